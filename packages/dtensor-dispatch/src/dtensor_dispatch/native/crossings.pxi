# A crossing is the plan of one boundary call, forward or backward (see _crossings.py).

cdef enum:
    NO_CAST = -1
    BACKWARD = -4  # starts a key. A forward key starts with -1 - direction, an op's with a positive serial.


@cython.final
cdef class Crossing(Entry):
    cdef object record
    cdef object spec  # of the input, held so that the address in the key is not reused
    cdef object mesh  # weak, for the same reason
    cdef str refusal
    cdef int64_t serial, cast_before, cast_after
    cdef Move move
    cdef Output output
    cdef bint keeps_spec, async_op
    cdef shim.Direction direction

    cdef object carry(self, local, mesh, bint wait):
        """Take a local tensor through the casts and the move."""
        if self.cast_before != NO_CAST:
            local = shim.THPVariable_Wrap(shim.cast(tensor_of(<PyObject*>local), self.cast_before))
        if self.move is not None:
            local = self.move.run(local, mesh, wait)
        if self.cast_after != NO_CAST:
            local = shim.THPVariable_Wrap(shim.cast(shim.checked_tensor(local), self.cast_after))
        return local


cdef inline Crossing cached_crossing(Key& key, mesh):
    cdef Crossing crossing = <Crossing>plans.get(key)
    return crossing if crossing is not None and shim.referent(crossing.mesh) == <PyObject*>mesh else None


cdef Crossing plan_crossing(Key& key, Crossing cached, str name, tuple arguments, spec, mesh, Tally tally):
    if cached is not None:
        ask("verify_crossing", (name, arguments, cached.record))
        return cached
    record, resized = ask("plan_crossing", (name, arguments))
    if verifying:
        ask("verify_crossing", (name, arguments, record))
    tally.count(RESIZED if resized else ASKED)
    cdef Crossing crossing = Crossing.__new__(Crossing)
    crossing.record, crossing.spec, crossing.mesh = record, spec, PyWeakref_NewRef(mesh, None)
    crossing.refusal, crossing.serial, crossing.keeps_spec = record.refusal, next_serial(), record.keeps_spec
    crossing.cast_before = NO_CAST if record.cast_before is None else shim.dtype_from_python(record.cast_before)
    crossing.cast_after = NO_CAST if record.cast_after is None else shim.dtype_from_python(record.cast_after)
    crossing.move = None if record.move is None else Move(*record.move)
    crossing.output, crossing.async_op = output_for(record.output), record.async_op
    if record.lasting:
        plans.put(key, crossing)
    return crossing


cdef inline bint write_placements(Key& key, placements) except -1:
    """Describe a sequence of torch's placements, or None. False if that is impossible."""
    cdef const Partial* partial
    cdef const StridedShard* strided
    if placements is None:
        key.push_back(NONE)
        return True
    if type(placements) is not tuple and type(placements) is not list:
        return False
    write_pair(key, LIST, len(placements))
    for placement in placements:
        kind = type(placement)
        if kind is TorchReplicate:
            key.push_back(REPLICATE)
        elif kind is TorchShard and shim.placement_of[Shard](placement):
            write_pair(key, SHARD, shim.placement_of[Shard](placement).dim)
        elif kind is TorchPartial and shim.placement_of[Partial](placement):
            partial = shim.placement_of[Partial](placement)
            key.push_back(PARTIAL)
            write_bytes(key, partial.reduce_op.data(), partial.reduce_op.size())
        elif kind is TorchStridedShard and shim.placement_of[StridedShard](placement):
            strided = shim.placement_of[StridedShard](placement)
            key.push_back(STRIDED)
            write_pair(key, strided.dim, strided.split_factor)
        else:
            return False
    return True


cdef inline bint write_sizes(Key& key, sizes) except -1:
    cdef int overflow = 0
    if sizes is None:
        key.push_back(NONE)
        return True
    if type(sizes) is not tuple and type(sizes) is not TorchSize:
        return False
    write_pair(key, LIST, len(sizes))
    for size in sizes:
        if type(size) is not int:
            return False
        key.push_back(PyLong_AsLongLongAndOverflow(size, &overflow))
        if overflow:
            return False
    return True


cdef inline bint write_dtype(Key& key, dtype) except -1:
    if dtype is not None and not shim.THPDtype_Check(dtype):
        return False
    key.push_back(NO_CAST if dtype is None else shim.dtype_from_python(dtype))
    return True


cdef inline bint write_local(Key& key, local) except -1:
    """Describe a local tensor, and where it lies. False if it is not one that we can wrap."""
    if not is_ordinary(<PyObject*>local):
        return False
    cdef const Tensor* tensor = &tensor_of(<PyObject*>local)
    write_plain(key, tensor)
    key.push_back(shim.device_type(tensor[0]))
    return True
