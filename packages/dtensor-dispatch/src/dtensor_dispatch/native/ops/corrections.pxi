# What a replay owes the corrections: telling them of the views, writes and lookups that they would see on torch's path.

cdef int note_copy(Signature signature, OpPlan plan, Call* call) except -1:
    """The operand of a view op has been redistributed, so the result will be a view of a copy."""
    if call.operands[0].dtensor != NULL and plan.redistributions[0] is not None:
        made = shim.THPVariable_Wrap(call.operands[0].local)
        arguments = signature.op, real_arguments(signature, call), made, plan.record.targets[0]
        call_python(for_corrections.note_copy, arguments)
    return 0


cdef inline int pass_writes_on(Signature signature, Call* call) except -1:
    if view_copies and not signature.written.empty() and writes_to_copy_or_base(signature, call):
        call_python(for_corrections.after_write, (signature.op, real_arguments(signature, call), {}))
    return 0


cdef bint writes_to_copy_or_base(Signature signature, Call* call) except -1:
    cdef size_t i
    cdef Operand* operand
    for i in range(call.operands.size()):
        operand = &call.operands[i]
        if operand.dtensor != NULL and is_ordinary(slot(operand.dtensor, LOCAL_SLOT)) and (
            find(signature.written.begin(), signature.written.end(), operand.argument) != signature.written.end()
        ):
            address = storage_address(slot(operand.dtensor, LOCAL_SLOT))
            if address in view_copies or address in view_bases:
                return True
    return False


cdef int zero_foreign_rows(OpPlan plan, IValue& rows) except -1:
    if rows.isTensor():
        call_python(for_corrections.zero_foreign_rows, (plan.masks, shim.THPVariable_Wrap(rows.toTensor())))
    return 0
