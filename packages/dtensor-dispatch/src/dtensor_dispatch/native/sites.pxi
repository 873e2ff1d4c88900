# A site is an op's Signature (see _signatures.py) in the form that the loop reads.

cdef enum Role:  # as in _signatures.Role
    BY_VALUE
    BY_TYPE
    EXPONENT
    DTYPE


@cython.final
cdef class Site:
    cdef object signature, op, family
    cdef Py_hash_t op_hash
    cdef Tally tally
    cdef str refusal
    cdef dict dispatch_rules  # by class, from torch.library.register_torch_dispatch
    cdef int64_t serial, epoch
    cdef vector[int] roles  # for each argument
    cdef vector[int] returned  # for each result, the argument that it is, or -1
    cdef vector[int] unversioned  # arguments whose writes autograd does not count
    cdef bint elementwise_lists, is_view, shares_version, shares_storage, reshapes_in_place

    def __cinit__(self, signature):
        self.signature, self.op, self.op_hash = signature, signature.op, hash(signature.op)
        self.tally, self.refusal, self.serial = tally_for(str(signature.op)), signature.refusal, next_serial()
        self.roles, self.returned, self.unversioned = signature.roles, signature.returned, signature.unversioned
        self.elementwise_lists, self.reshapes_in_place = signature.elementwise_lists, signature.reshapes_in_place
        self.shares_version, self.shares_storage = signature.shares_version, signature.shares_storage
        self.is_view, self.family = signature.is_view, signature.family
        self.dispatch_rules = signature.dispatch_rules

    cdef inline str refusal_now(self, const Op& op, PyTypeObject* wrapper_type):
        """What may have changed since the site was made."""
        if self.op is None:
            return self.refusal
        if self.roles.size() != shim.argument_count(op) or self.returned.size() != shim.result_count(op):
            return "the op was defined again"
        if self.dispatch_rules and <object>wrapper_type in self.dispatch_rules:
            return "the op has a rule from register_torch_dispatch"
        return None

    cdef inline bint has_custom_handler(self) except -1:
        # Looked up on every call: loss_parallel changes this dict, and context parallel replaces it.
        handlers = dispatcher_attributes["_custom_op_handlers"]
        if type(handlers) is not dict:
            return self.op in handlers
        return shim.dict_get_by_hash(handlers, self.op, self.op_hash) != NULL


cdef inline Site site_of(PyObject** kept, const Op& op):
    if kept[0] != NULL and (<Site>kept[0]).epoch == epoch:
        return <Site>kept[0]
    cdef int64_t began = epoch
    names = op.operator_name().name.decode(), op.operator_name().overload_name.decode()
    cdef Site site = Site(ask("signature", names))
    site.epoch = began
    set_slot(<PyObject*>kept, 0, site)
    return site


cdef inline void replace_arguments(Stack* stack, size_t count, Stack& results) noexcept:
    cdef size_t i
    stack.resize(stack.size() - count)
    for i in range(results.size()):
        stack.push_back(move(results[i]))
