# A call's arguments as Python objects, for the planner or for a decomposition.

cdef object describe_call(Signature signature, Call* call, Py_ssize_t element):
    """The call as the planner sees it, an OpCall: with a core Spec in place of each operand."""
    cdef size_t i
    cdef Operand* operand
    cdef const IValue* value
    meshes, specs, arguments = [], [], []
    for i in range(call.covered.size()):
        if call.covered[i].dtensor != NULL:
            meshes.append(<object>call.covered[i].mesh.get())
    for i in range(call.covered.size()):
        operand = call.covered[i]
        if operand.dtensor != NULL:
            specs.append(<object>operand.spec.get())
        elif meshes:
            specs.append(call_python(planner.identify_plain, (shim.THPVariable_Wrap(operand.local), meshes[0])))
        else:
            specs.append(None)
    remaining = iter(specs)
    for i in range(call.count):
        value = &call.arguments[i]
        if element >= 0 and value.isList() and value.toListRef().size():
            arguments.append([python_value(&value.toListRef()[element], remaining)])
        elif signature.parameters[i].is_dtype and value.isInt():
            arguments.append(shim.dtype_to_python(value.toInt()))
        else:
            arguments.append(python_value(value, remaining))
    return new_record(planner.OpCall, (signature.record, arguments, specs, meshes))


cdef object python_value(const IValue* value, specs):
    cdef size_t i
    if is_operand(value[0]):
        return next(specs)
    if value.isList():
        return [python_value(&value.toListRef()[i], specs) for i in range(value.toListRef().size())]
    return shim.to_python(value[0])


cdef list real_arguments(Signature signature, Call* call):
    cdef size_t i
    return [
        shim.dtype_to_python(call.arguments[i].toInt())
        if signature.parameters[i].is_dtype and call.arguments[i].isInt()
        else shim.to_python(call.arguments[i])
        for i in range(call.count)
    ]
