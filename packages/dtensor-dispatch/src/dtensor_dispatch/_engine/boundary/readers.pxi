# With merged collectives, the usual cases of _merging/readers.py. Each leaves any other to it, with nothing changed.

cdef enum:
    FEW_READERS = 8

cdef object agreed_mesh = None  # weak: the last whose ranks are known to merge


def switch_merging(functions):
    """Those of _merging/switch.py, or None."""
    global merging, agreed_mesh
    merging, agreed_mesh = functions, None


cdef inline int agree_on_merging(mesh) except -1:
    global agreed_mesh
    if agreed_mesh is None or shim.referent(agreed_mesh) != <PyObject*>mesh:
        call_python(merging.agree, (mesh,))
        agreed_mesh = PyWeakref_NewRef(mesh, None)
    return 0


cdef inline int drop_gathers() except -1:
    del (<list?>merging.latest.gathers)[:]
    return 0


cdef int join_readers(BoundaryCall call, shim.Edge& edge) except -1:
    source, way_back = shim.node_object(edge), call.plan.way_back
    by_hook = source.metadata.get((merging.option, edge.input_nr, way_back, call.mesh))
    known = (<dict?>by_hook).get(None) if by_hook is not None and len(by_hook) == 1 else None
    readers = None if known is None else known()
    if readers is None or len(readers.members) > FEW_READERS:
        call_python(merging.join, (call, source, edge.input_nr, way_back, call.mesh))
    else:
        readers.members.append(PyWeakref_NewRef(call, None))
        call.readers = readers
    return 0


cdef object share_to_send(BoundaryCall call, grad):
    readers = call.readers
    if readers is None:
        return grad
    cdef dict waiting = readers.waiting
    backward = shim.current_backward()
    others, kept = waiting.get(backward) or (other_readers(call), None)
    total = None
    if others is not None and merging is not None and len(readers.by_hook) == 1:
        total = added_terms(kept, grad) if others or kept is not None else grad
    if total is None:
        return call_python(readers.pass_on, (call, grad))
    drop_gathers()
    if not others:
        waiting.pop(backward, None)
        return total
    agree_on_merging(call.mesh)
    waiting[backward] = others - 1, total
    return None


cdef inline object other_readers(BoundaryCall call):
    """How many this backward runs, or None if one is a node of torch's."""
    cdef int count = 0
    for member in <list?>call.readers.members:
        other = member()
        if type(other) is BoundaryCall:
            count += other is not call and (<BoundaryCall>other).is_scheduled()
        elif other is not None:
            return None
    return count


cdef object added_terms(kept, grad):
    cdef Unwrapped term = take_input(grad), total
    if grad_mode() or term.refusal is not None or term.requires_grad() or not is_plain(<PyObject*>term.local):
        return None
    if not is_partial_sum(term.spec):
        return None
    if kept is None:
        torch_spec, whole = <object>slot(<PyObject*>grad, SPEC_SLOT), tensor_of(<PyObject*>grad)
        return new_dtensor(term.local, torch_spec, whole.sizes(), whole.strides())
    total = take_input(kept)
    if total.refusal is not None or total.spec is not term.spec or total.mesh is not term.mesh:
        return None
    # Python holds it twice: in the DTensor, and in `total`.
    if not (is_plain(<PyObject*>total.local) and shim.is_only_holder(<PyObject*>total.local, 2)):
        return None
    total.local.add_(term.local)
    return kept


cdef inline bint is_partial_sum(spec) except -1:
    cdef bint has_sum = False
    for placement in <tuple>spec.layout.placements:
        if placement is CORE_SUM:
            has_sum = True
        elif isinstance(placement, CORE_PARTIALS):
            return False
    return has_sum
