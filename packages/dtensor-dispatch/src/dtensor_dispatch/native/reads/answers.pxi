# Which function answers each read that _runtime/reads.py names.

cdef int bind_reads(names) except -1:
    global TorchPlacement
    TorchPlacement = names.Placement
    bind_meshes(names)
    bind_groups(names)
    return bind_submeshes(names)


cdef Answer answer_for(str name) except NULL:
    if name == "__eq__":
        return answer_equal
    if name == "dim":
        return answer_dim
    if name == "reduce_op":
        return answer_reduce_op
    if name == "is_shard":
        return answer_is_shard
    if name == "is_replicate":
        return answer_is_replicate
    if name == "is_partial":
        return answer_is_partial
    if name == "__instancecheck__":
        return answer_isinstance
    if name == "size":
        return answer_size
    if name == "shape":
        return answer_shape
    if name == "get_group":
        return answer_group
    if name == "get_local_rank":
        return answer_local_rank
    if name == "get_rank":
        return answer_rank
    if name == "__getitem__":
        return answer_submesh
    raise ValueError(f"there is no shortcut for {name}")
