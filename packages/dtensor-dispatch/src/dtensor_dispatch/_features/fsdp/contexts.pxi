# The contexts that FSDP2's hooks enter, each of which costs more to build than to be in.

@cython.final
cdef class NoContext:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        pass


cdef NoContext no_context = NoContext()


def no_range(name, args=None):
    """Removable once `record_function` is cheap while no one listens."""
    return no_context


def no_type_checks():
    """Removable once torch stops defining a new context manager for each call."""
    if (<dict?>fsdp.DISTRIBUTED).get("_spmd_types_available") is False:
        return no_context
    # The checker is a torch function mode, which torch takes off while it runs a backward.
    if not shim.has_torch_function_mode() and shim.current_backward() < 0:
        return no_context
    is_checking = getattr((<dict?>fsdp.MODULES).get("spmd_types"), "is_type_checking", None)
    return NotImplemented if is_checking is None or is_checking() else no_context


def disabling_dynamo(msg=None, wrapping=True):
    """FSDP2 wraps a hook anew for each call, and Dynamo is off already. Removable once it wraps each hook once."""
    return as_it_is if msg == fsdp.HOOKS_REASON and not observed() else NotImplemented


def as_it_is(hook):
    return hook


def unwrapped_hook(fn):
    """Removable with `disabling_dynamo`."""
    return fn if shim.code_of(<PyObject*>fn) and fsdp.WRAPPED_BY_DYNAMO not in fn.__dict__ else NotImplemented
