# An async tensor, torch's AsyncCollectiveTensor, wraps the result of a collective that may still be running.

cdef object wrap_async(elem, const Tensor* base):
    cdef Tensor* inner = &tensor_of(<PyObject*>elem)
    wrapper = shim.new_wrapper(shim.async_type, inner[0], inner.sizes(), inner.strides(), base, NULL)
    set_slot(<PyObject*>wrapper, ELEM_SLOT, elem)
    set_slot(<PyObject*>wrapper, COMPLETED_SLOT, False)
    return wrapper


cdef object wait_for(wrapper):
    cdef Stack stack
    cdef shim.BelowAutograd below
    elem = <object>slot(<PyObject*>wrapper, ELEM_SLOT)
    if slot(<PyObject*>wrapper, COMPLETED_SLOT) == <PyObject*>True:
        return elem
    below.enter()
    stack.push_back(IValue(tensor_of(<PyObject*>elem)))
    shim.call_without_gil(wait_op[0], &stack)
    set_slot(<PyObject*>wrapper, COMPLETED_SLOT, True)
    return shim.THPVariable_Wrap(move(stack[0].toTensor()))


cdef Counters collective_counters = counters_for("functional collective")


cdef int serve_wrapping(IValue& argument) except -1:
    """The op that each functional collective ends with."""
    elem = shim.THPVariable_Wrap(argument.toTensor())
    if async_watch.objects() or not is_plain(<PyObject*>elem):
        return collective_counters.fall_back(PATCHED if is_plain(<PyObject*>elem) else ODD_LOCAL)
    collective_counters.count(HIT)
    wrapper = wrap_async(elem, NULL)
    if tensor_of(<PyObject*>elem).requires_grad():
        tensor_of(<PyObject*>wrapper).set_requires_grad(True)
    (&argument)[0] = IValue(tensor_of(<PyObject*>wrapper))
    return 1
