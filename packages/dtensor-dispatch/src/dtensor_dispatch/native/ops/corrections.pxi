# The calls that a correction must see, although their plan holds for others with the same key.

cdef bint correcting = False


cdef inline str reason_against_writes(Signature signature, Call* call):
    """A view that was redistributed is a copy, and _corrections/views.py passes a write to it on."""
    cdef size_t i, j
    cdef Operand* operand
    for j in range(signature.written.size() if correcting and not signature.reshapes_in_place else 0):
        for i in range(call.first_operand[signature.written[j]], call.operands.size()):
            operand = &call.operands[i]
            if operand.argument != signature.written[j]:
                break
            if operand.dtensor != NULL and tensor_of(operand.dtensor).is_view() and is_copy(operand):
                return "a correction runs it: a write to a redistributed copy"
    return None


cdef bint is_copy(Operand* view) noexcept:
    cdef PyObject* base = object_of(shim.base_of(tensor_of(view.dtensor)))
    if base == NULL or not PyObject_TypeCheck(<object>base, shim.dtensor_type):
        return False
    cdef PyObject* original = slot(base, LOCAL_SLOT)
    if not (is_plain(original) and is_plain(slot(view.dtensor, LOCAL_SLOT))):
        return True  # for Python to tell
    return not shim.shares_memory(view.local, tensor_of(original))


cdef inline str reason_against_masks(tuple masks):
    if correcting and call_python(torch_names.any_mask_in_use, (masks,)):
        return "a correction runs it: two lookups that share a mask"
    return None
