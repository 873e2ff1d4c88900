# The key of an op's plan: the op, the default dtype, each operand's spec, and the other arguments.

cdef extern from "Python.h":
    uint64_t thread_serial "PyThreadState_GetID"(PyThreadState*)


cdef inline bint write_key(Key& key, Signature signature, Call* call, Py_ssize_t element) except -1:
    """Describe the whole call, or with `element`, that place in each list. False if that is impossible."""
    cdef size_t argument, cursor
    cdef const IValue* value
    key.resize(0)
    key.push_back(signature.serial)
    key.push_back(<int64_t>default_dtype())
    if signature.may_leave_mask:
        key.push_back(thread_serial(PyThreadState_Get()))
    call.covered.clear()
    for argument in range(call.count):
        value, cursor = &call.arguments[argument], call.first_operand[argument]
        if element >= 0 and value.isList() and value.toListRef().size():
            value, cursor = &value.toListRef()[element], cursor + element
        if not write_value(key, value, signature.parameters[argument], call, &cursor):
            return False
    return True


cdef bint write_value(Key& key, const IValue* value, Parameter parameter, Call* call, size_t* cursor) except -1:
    cdef Operand* operand
    cdef const Tensor* number
    cdef size_t i
    if is_operand(value[0]):
        operand = &call.operands[cursor[0]]
        cursor[0] += 1
        call.covered.push_back(operand)
        if operand.dtensor != NULL:
            write_pair(key, DTENSOR, <int64_t>operand.spec.get())
        else:
            write_plain(key, &operand.local)
    elif value.isInt():
        if parameter.is_dtype and not shim.is_dtype(value.toInt()):
            return False
        write_pair(key, INT, value.toInt() if in_key(parameter, value.toInt()) else -1)
    elif value.isDouble():
        write_pair(key, DOUBLE, bits_of(value.toDouble()) if in_key(parameter, value.toDouble()) else -1)
    elif value.isBool():
        write_pair(key, BOOL, value.toBool() if not parameter.type_only else -1)
    elif value.isNone() or (value.isTensor() and not value.toTensor().defined()):
        key.push_back(NONE)
    elif value.isTensor():
        number = &value.toTensor()
        if not number.is_cpu() or shim.is_subclass(number[0]):
            return False
        write_pair(key, WRAPPED, <int64_t>number.scalar_type())
        if not parameter.type_only:
            write_bytes(key, <const char*>number.const_data_ptr(), number.itemsize())
    elif value.isList():
        write_pair(key, LIST, value.toListRef().size())
        for i in range(value.toListRef().size()):
            if not write_value(key, &value.toListRef()[i], parameter, call, cursor):
                return False
    elif value.isComplexDouble():
        key.push_back(COMPLEX)
        if not parameter.type_only:
            write_pair(key, bits_of(value.toComplexDouble().real()), bits_of(value.toComplexDouble().imag()))
    elif value.isString():
        key.push_back(STRING)
        write_bytes(key, value.toStringRef().data(), value.toStringRef().size())
    elif value.isDevice():
        key.push_back(DEVICE)
        write_pair(key, <int64_t>value.toDevice().type(), value.toDevice().index())
    else:
        return False
    return True


cdef inline bint in_key(Parameter parameter, double number) noexcept:
    if parameter.is_exponent:
        return number == 0 or number == 0.5 or number == 1 or number == 2
    return not parameter.type_only
