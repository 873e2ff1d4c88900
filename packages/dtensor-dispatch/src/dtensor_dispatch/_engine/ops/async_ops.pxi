# One op on AsyncCollectiveTensors. A view of one is async too, and any other op waits for it first.

cdef Counters async_counters = counters_for("AsyncCollectiveTensor")


cdef int serve_async_op(PyObject** kept, const Op& op, Stack* stack) except -1:
    cdef Signature signature = signature_of(kept, op)
    cdef size_t i, count = signature.parameters.size()
    cdef Stack inner
    if observed():
        return async_counters.count(WITH_MODE, reason_observed())
    reason = PATCHED if async_watch.objects() else signature.reason_against_now(op, shim.async_type)
    if reason is not None:
        return async_counters.fall_back(reason)
    cdef IValue* arguments = stack.data() + stack.size() - count
    for i in range(count):
        if not holds_only_ordinary(arguments[i]):
            return async_counters.fall_back(SUBCLASS)
    async_counters.count(HIT)
    held = []
    inner.assign(arguments, arguments + count)
    for i in range(count):
        unwrap_async(inner[i], not signature.is_view, held)
    shim.call_without_gil(op, &inner)
    if signature.is_view:
        for i in range(inner.size()):
            rewrap_async(inner[i], &arguments[0].toTensor() if arguments[0].isTensor() else NULL)
    replace_arguments(stack, count, inner)
    return 1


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


cdef int unwrap_async(IValue& value, bint wait, list held) except -1:
    cdef size_t i
    if value.isTensor() and is_async(object_of(value.toTensor())):
        wrapper = <object>object_of(value.toTensor())
        elem = wait_for(wrapper) if wait else <object>slot(<PyObject*>wrapper, ELEM_SLOT)
        held.append(elem)
        (&value)[0] = IValue(tensor_of(<PyObject*>elem))
    elif value.isList() and value.toListRef().size() and not value.toListRef()[0].isInt():
        (&value)[0] = shim.copy_of_list(value)
        for i in range(value.toListRef().size()):
            unwrap_async(shim.item(value, i), wait, held)
    return 0


cdef int rewrap_async(IValue& value, const Tensor* base) except -1:
    cdef size_t i
    if value.isTensor() and value.toTensor().defined():
        wrapper = wrap_async(shim.THPVariable_Wrap(move(value.toTensor())), base)
        (&value)[0] = IValue(tensor_of(<PyObject*>wrapper))
    elif value.isList():
        (&value)[0] = shim.copy_of_list(value)
        for i in range(value.toListRef().size()):
            rewrap_async(shim.item(value, i), base)
    return 0
