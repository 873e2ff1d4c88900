# Recognising the hooks that torch's parallel styles put on a module. __init__.py finds their code.

cpdef enum Role:
    UNKNOWN = -1
    MODULE_CALL = 0
    MODULE_CALL_IMPL
    MODULE_GETATTR
    LINEAR_FORWARD
    DISTRIBUTED_HOOK  # calls one of the next six, with arguments bound to it
    COLWISE_INPUT
    COLWISE_OUTPUT
    ROWWISE_INPUT
    ROWWISE_OUTPUT
    SEQUENCE_INPUT
    SEQUENCE_OUTPUT
    PREPARE_INPUT
    PREPARE_KEYWORDS
    PREPARE_OUTPUT


cdef vector[pair[int64_t, int]] roles  # by the address of a code object
cdef list known_code  # held so that those addresses are not reused
cdef list role_counters = [None] * (<int>PREPARE_OUTPUT + 1)
cdef object Bound, PrepareInput, PrepareOutput
cdef tuple PREPARE_METHODS = ("_prepare_input_fn", "_prepare_input_kwarg_fn", "_prepare_input_arg", "_prepare_out_fn")


cdef int learn_roles(list known) except -1:
    global known_code
    roles.clear()
    known_code = known
    for code, role, style in known:
        role_counters[role] = counters_for(style)
        roles.push_back(pair[int64_t, int](<int64_t><PyObject*>code, role))
    return 0


cdef inline Role role_of(PyObject* function) noexcept:
    cdef int64_t code = <int64_t>shim.code_of(function)
    cdef size_t i
    for i in range(roles.size()):
        if roles[i].first == code:
            return <Role>roles[i].second
    return UNKNOWN


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Hook:
    """A style's hook, as it is at this call."""
    cdef Role role
    cdef object function, mesh
    cdef object options  # the bound arguments, or for the PrepareModule styles, the style

    cdef inline bint is_for_input(self) noexcept:
        return self.role in (COLWISE_INPUT, ROWWISE_INPUT, SEQUENCE_INPUT, PREPARE_INPUT, PREPARE_KEYWORDS)

    cdef inline Counters counters(self):
        return <Counters>role_counters[<int>self.role]


cdef inline Hook read_hook(function):
    """None for anyone else's."""
    cdef Role role = role_of(<PyObject*>function)
    if role != DISTRIBUTED_HOOK and role < PREPARE_INPUT:
        return None
    if shim.captured(function, 0) == NULL or shim.captured(function, 1) == NULL:
        return None
    mesh, options = <object>shim.captured(function, 0), <object>shim.captured(function, 1)
    if role == DISTRIBUTED_HOOK:
        if type(options) is not Bound or options.keywords:
            return None
        called, options = options.func, options.args
        role = role_of(<PyObject*>called)
        if not COLWISE_INPUT <= role <= SEQUENCE_OUTPUT or len(options) != (2 if role < SEQUENCE_INPUT else 1):
            return None
    else:
        if type(options) is not (PrepareOutput if role == PREPARE_OUTPUT else PrepareInput):
            return None
        fields = shim.PyObject_GenericGetDict(options, NULL)
        for name in PREPARE_METHODS:
            if name in fields:
                return None
    cdef Hook hook = Hook.__new__(Hook)
    hook.role, hook.function, hook.mesh, hook.options = role, function, mesh, options
    return hook
