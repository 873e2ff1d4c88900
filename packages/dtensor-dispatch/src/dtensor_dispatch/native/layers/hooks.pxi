# Recognising the hooks that torch's parallel styles put on a module. _runtime/layers.py finds their code.

cdef enum Role:  # in the order of `roles` there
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
cdef list known_code = []  # held so that those addresses are not reused
cdef list role_counters = []
cdef object Bound, PrepareInput, PrepareOutput
cdef tuple PREPARE_METHODS


cdef int bind_styles(layers) except -1:
    global Bound, PrepareInput, PrepareOutput, PREPARE_METHODS
    for role, (name, codes) in enumerate(layers.roles()):
        role_counters.append(counters_for(name) if name else None)
        for code in codes:
            known_code.append(code)
            roles.push_back(pair[int64_t, int](<int64_t><PyObject*>code, role))
    Bound, PrepareInput, PrepareOutput = layers.Bound, layers.PrepareModuleInput, layers.PrepareModuleOutput
    PREPARE_METHODS = torch_names.PREPARE_INPUT_METHODS + torch_names.PREPARE_OUTPUT_METHODS
    return 0


cdef inline Role role_of(PyObject* function) noexcept:
    cdef int64_t code = <int64_t>fusing.code_of(function)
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
    if fusing.captured(function, 0) == NULL or fusing.captured(function, 1) == NULL:
        return None
    mesh, options = <object>fusing.captured(function, 0), <object>fusing.captured(function, 1)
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
