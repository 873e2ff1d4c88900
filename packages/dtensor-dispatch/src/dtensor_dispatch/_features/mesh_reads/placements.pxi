# Reads of torch's placements, straight from their C++ values. pybind11 takes several times as long to find a value,
# and microseconds to give up on comparing two of different classes.
# Removable once torch binds placements without pybind11, and with a metaclass whose `isinstance` is native.

cdef enum:
    UNKNOWN_PLACEMENT = -1

cdef object TorchPlacement


cdef inline int placement_tag(placement) noexcept:
    """The tag of one of torch's own four classes, whose value may then be read."""
    cdef int tag
    kind = type(placement)
    if kind is TorchShard:
        tag = SHARD
    elif kind is TorchReplicate:
        tag = REPLICATE
    elif kind is TorchPartial:
        tag = PARTIAL
    elif kind is TorchStridedShard:
        tag = STRIDED
    else:
        return UNKNOWN_PLACEMENT
    return tag if is_constructed(placement) else UNKNOWN_PLACEMENT


cdef object answer_equal(Shortcut shortcut, placement, other, ReadCall& call):
    cdef int tag = placement_tag(placement), other_tag = placement_tag(other)
    if tag == UNKNOWN_PLACEMENT or tag == STRIDED or other_tag == UNKNOWN_PLACEMENT:
        return call.on_stock()
    if tag != other_tag:
        return NotImplemented
    if tag == SHARD:
        return shim.placement_of[Shard](placement).dim == shim.placement_of[Shard](other).dim
    if tag == PARTIAL:
        return shim.placement_of[Partial](placement).reduce_op == shim.placement_of[Partial](other).reduce_op
    return True


cdef object answer_dim(Shortcut shortcut, placement, _, ReadCall& call):
    return shim.placement_of[Shard](placement).dim if placement_tag(placement) == SHARD else call.on_stock()


cdef object answer_reduce_op(Shortcut shortcut, placement, _, ReadCall& call):
    if placement_tag(placement) != PARTIAL:
        return call.on_stock()
    cdef const Partial* partial = shim.placement_of[Partial](placement)
    return partial.reduce_op.data()[:partial.reduce_op.size()].decode()


cdef object answer_is_shard(Shortcut shortcut, placement, dim, ReadCall& call):
    cdef int tag = placement_tag(placement), overflow = 0
    cdef int64_t wanted = PyLong_AsLongLongAndOverflow(dim, &overflow) if type(dim) is int else 0
    if tag == UNKNOWN_PLACEMENT or overflow or (dim is not None and type(dim) is not int):
        return call.on_stock()
    return tag == SHARD and (dim is None or shim.placement_of[Shard](placement).dim == wanted)


cdef object answer_is_replicate(Shortcut shortcut, placement, _, ReadCall& call):
    cdef int tag = placement_tag(placement)
    if tag == UNKNOWN_PLACEMENT:
        return call.on_stock()
    return tag == REPLICATE


cdef object answer_is_partial(Shortcut shortcut, placement, reduce_op, ReadCall& call):
    cdef int tag = placement_tag(placement)
    if tag == UNKNOWN_PLACEMENT or reduce_op is not None:
        return call.on_stock()
    return tag == PARTIAL


cdef object answer_isinstance(Shortcut shortcut, kind, placement, ReadCall& call):
    """The metaclass also serves other classes, and looks inside the stand-ins that tracers make."""
    cdef bint is_torchs = kind is TorchShard or kind is TorchReplicate or kind is TorchPartial
    if not (is_torchs or kind is TorchStridedShard or kind is TorchPlacement):
        return call.on_stock()
    if placement_tag(placement) == UNKNOWN_PLACEMENT:
        return call.on_stock()
    return PyObject_TypeCheck(placement, <PyTypeObject*>kind)
