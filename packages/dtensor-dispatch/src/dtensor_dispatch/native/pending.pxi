# AsyncCollectiveTensor: the result of a collective that may still be running. A view of one is
# pending too, and any other op waits for it first.

cdef Tally pending_tally = tally_for("AsyncCollectiveTensor")


cdef inline bint is_plain(PyObject* tensor) noexcept:
    cdef PyTypeObject* kind = Py_TYPE(<object>tensor) if tensor else <PyTypeObject*>NULL
    return (kind == shim.tensor_type or kind == <PyTypeObject*>Parameter) and shim.is_dense(tensor_of(tensor))


cdef inline bint is_pending(PyObject* tensor) noexcept:
    return tensor != NULL and Py_TYPE(<object>tensor) == shim.pending_type and is_plain(slot(tensor, ELEM_SLOT))


cdef inline bint is_ordinary(PyObject* local) noexcept:
    """Whether `local`, which may be null or any object, is a tensor whose ops do the same from C++ as from Python."""
    return is_plain(local) or is_pending(local)


cdef bint holds_only_ordinary(const IValue& value) noexcept:
    cdef size_t i
    if value.isTensor():
        if object_of(value.toTensor()) == NULL:
            return not shim.is_subclass(value.toTensor())
        return is_ordinary(object_of(value.toTensor()))
    for i in range(value.toListRef().size() if value.isList() else 0):
        if not holds_only_ordinary(value.toListRef()[i]):
            return False
    return True


cdef object wrap_pending(elem, const Tensor* base):
    cdef Tensor* inner = &tensor_of(<PyObject*>elem)
    pending = shim.new_wrapper(shim.pending_type, inner[0], inner.sizes(), inner.strides(), base, NULL)
    set_slot(<PyObject*>pending, ELEM_SLOT, elem)
    set_slot(<PyObject*>pending, COMPLETED_SLOT, False)
    return pending


cdef object wait_for(pending):
    cdef Stack stack
    cdef shim.BelowAutograd below
    elem = <object>slot(<PyObject*>pending, ELEM_SLOT)
    if slot(<PyObject*>pending, COMPLETED_SLOT) == <PyObject*>True:
        return elem
    below.enter()
    stack.push_back(IValue(tensor_of(<PyObject*>elem)))
    shim.call_without_gil(wait_op[0], &stack)
    set_slot(<PyObject*>pending, COMPLETED_SLOT, True)
    return shim.THPVariable_Wrap(move(stack[0].toTensor()))


cdef int unwrap_pending(IValue& value, bint wait, list held) except -1:
    cdef size_t i
    if value.isTensor() and is_pending(object_of(value.toTensor())):
        pending = <object>object_of(value.toTensor())
        elem = wait_for(pending) if wait else <object>slot(<PyObject*>pending, ELEM_SLOT)
        held.append(elem)
        (&value)[0] = IValue(tensor_of(<PyObject*>elem))
    elif value.isList() and value.toListRef().size() and not value.toListRef()[0].isInt():
        (&value)[0] = shim.copy_of_list(value)
        for i in range(value.toListRef().size()):
            unwrap_pending(shim.item(value, i), wait, held)
    return 0


cdef int rewrap_pending(IValue& value, const Tensor* base) except -1:
    cdef size_t i
    if value.isTensor() and value.toTensor().defined():
        pending = wrap_pending(shim.THPVariable_Wrap(move(value.toTensor())), base)
        (&value)[0] = IValue(tensor_of(<PyObject*>pending))
    elif value.isList():
        (&value)[0] = shim.copy_of_list(value)
        for i in range(value.toListRef().size()):
            rewrap_pending(shim.item(value, i), base)
    return 0


cdef int serve_op_on_pending(PyObject** kept, const Op& op, Stack* stack) except -1:
    cdef Site site = site_of(kept, op)
    cdef size_t i, count = site.roles.size()
    cdef Stack inner
    if observed():
        return pending_tally.count(WITH_MODE, OBSERVED)
    refusal = PATCHED if any_patched(bypassed_by_pending) else site.refusal_now(op, shim.pending_type)
    if refusal is not None:
        return pending_tally.decline(refusal)
    cdef IValue* arguments = stack.data() + stack.size() - count
    for i in range(count):
        if not holds_only_ordinary(arguments[i]):
            return pending_tally.decline(SUBCLASS)
    pending_tally.count(CACHED)
    held = []
    inner.assign(arguments, arguments + count)
    for i in range(count):
        unwrap_pending(inner[i], not site.is_view, held)
    shim.call_without_gil(op, &inner)
    if site.is_view:
        for i in range(inner.size()):
            rewrap_pending(inner[i], &arguments[0].toTensor() if arguments[0].isTensor() else NULL)
    replace_arguments(stack, count, inner)
    return 1
