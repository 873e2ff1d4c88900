# Reading a call: its operands, and the key of its plan.

cdef enum:
    RECENT = 32


cdef cppclass Operand:
    # A tensor among the arguments. Numbers that torch has wrapped in tensors are not operands.
    int argument
    Py_ssize_t index  # within a list argument, or -1
    PyObject* dtensor  # null for a plain tensor; the caller's stack owns it
    PyObject* torch_spec
    Ref spec, mesh, move
    # Our own reference also spares the local op the GIL, which the last one beside Python's needs.
    Tensor local


cdef cppclass Call:
    IValue* arguments
    size_t count
    Few[Operand] operands  # in argument order
    Few[size_t] first_operand  # for each argument
    Few[Operand*] chosen  # those that the current key covers
    unsigned recent[RECENT]  # by a spec's address, an operand that may have the same one


cdef enum Tag:  # every value in a key starts with one, so no two calls can spell the same key
    NONE, BOOL, INT, DOUBLE, COMPLEX, STRING, DEVICE, LIST, WRAPPED, PLAIN, DTENSOR, SHARD, STRIDED, REPLICATE, PARTIAL


cdef inline bint is_operand(const IValue& value) noexcept:
    if not value.isTensor() or not value.toTensor().defined():
        return False
    return not value.toTensor().unsafeGetTensorImpl().is_wrapped_number()


cdef inline str find_operands(Call* call):
    """Return None, or why the call must go to stock."""
    cdef size_t argument, index, most = 0
    cdef Values items
    memset(call.recent, 0, sizeof(call.recent))
    for argument in range(call.count):
        if call.arguments[argument].isList():
            most += call.arguments[argument].toListRef().size()
    if most > 8:
        call.operands.reserve(most + call.count)
    for argument in range(call.count):
        call.first_operand.push_back(call.operands.size())
        if is_operand(call.arguments[argument]):
            refusal = add_operand(call, &call.arguments[argument].toTensor(), argument, -1)
            if refusal is not None:
                return refusal
        elif call.arguments[argument].isList():
            items = call.arguments[argument].toListRef()
            for index in range(items.size()):
                if is_operand(items[index]):
                    refusal = add_operand(call, &items[index].toTensor(), argument, index)
                    if refusal is not None:
                        return refusal
                elif items[index].isList():
                    return "an argument is a list of lists"
    return None


cdef inline str add_operand(Call* call, const Tensor* tensor, int argument, Py_ssize_t index):
    call.operands.emplace_back()
    cdef Operand* operand = &call.operands.back()
    operand.argument, operand.index = argument, index
    operand.dtensor = operand.torch_spec = <PyObject*>NULL
    if not shim.is_subclass(tensor[0]):
        operand.local = tensor[0]
        if not shim.is_dense(tensor[0]):
            return UNKEYABLE
        if object_of(tensor[0]) != NULL and not is_plain(object_of(tensor[0])):
            return SUBCLASS
        if tensor.numel() != 1:
            return None if implicit_replication() else "a plain tensor is mixed with DTensors"
        return "a plain tensor of shape (1,) is mixed with DTensors" if tensor.dim() == 1 else None

    cdef PyObject* dtensor = object_of(tensor[0])
    if dtensor == NULL or Py_TYPE(<object>dtensor) != shim.dtensor_type:
        return SUBCLASS
    cdef PyObject* torch_spec = slot(dtensor, SPEC_SLOT)
    cdef unsigned* twin = &call.recent[(<size_t>torch_spec * 0x9E3779B1ULL >> 20) % RECENT]
    if torch_spec and twin[0] < call.operands.size() and call.operands[twin[0]].torch_spec == torch_spec:
        operand.spec = call.operands[twin[0]].spec
        operand.mesh = call.operands[twin[0]].mesh
    else:
        refusal = identify(dtensor, &operand.spec, &operand.mesh)
        if refusal is not None:
            return refusal
        twin[0], operand.torch_spec = call.operands.size() - 1, torch_spec
    if not is_ordinary(slot(dtensor, LOCAL_SLOT)):
        if slot(dtensor, LOCAL_SLOT):
            check_local(<object>slot(dtensor, LOCAL_SLOT))  # torch's own path does not, and would crash
        return ODD_LOCAL
    operand.dtensor, operand.local = dtensor, tensor_of(slot(dtensor, LOCAL_SLOT))
    return None


cdef inline bint write_key(Key& key, Site site, Call* call, Py_ssize_t element) except -1:
    """Describe the whole call, or with `element`, that place in each list. False if that is impossible."""
    cdef size_t argument, cursor
    cdef const IValue* value
    key.resize(0)
    key.push_back(site.serial)
    key.push_back(<int64_t>default_dtype())
    call.chosen.clear()
    for argument in range(call.count):
        value, cursor = &call.arguments[argument], call.first_operand[argument]
        if element >= 0 and value.isList() and value.toListRef().size():
            value, cursor = &value.toListRef()[element], cursor + element
        if not write_value(key, value, site.roles[argument], call, &cursor):
            return False
    return True


cdef bint write_value(Key& key, const IValue* value, int role, Call* call, size_t* cursor) except -1:
    cdef Operand* operand
    cdef const Tensor* number
    cdef size_t i
    if is_operand(value[0]):
        operand = &call.operands[cursor[0]]
        cursor[0] += 1
        call.chosen.push_back(operand)
        if operand.dtensor != NULL:
            write_pair(key, DTENSOR, <int64_t>operand.spec.get())
        else:
            write_plain(key, &operand.local)
    elif value.isInt():
        if role == DTYPE and not shim.is_dtype(value.toInt()):
            return False
        write_pair(key, INT, value.toInt() if in_key(role, value.toInt()) else -1)
    elif value.isDouble():
        write_pair(key, DOUBLE, bits_of(value.toDouble()) if in_key(role, value.toDouble()) else -1)
    elif value.isBool():
        write_pair(key, BOOL, value.toBool() if role != BY_TYPE else -1)
    elif value.isNone() or (value.isTensor() and not value.toTensor().defined()):
        key.push_back(NONE)
    elif value.isTensor():
        number = &value.toTensor()
        if not number.is_cpu() or shim.is_subclass(number[0]):
            return False
        write_pair(key, WRAPPED, <int64_t>number.scalar_type())
        if role != BY_TYPE:
            write_bytes(key, <const char*>number.const_data_ptr(), number.itemsize())
    elif value.isList():
        write_pair(key, LIST, value.toListRef().size())
        for i in range(value.toListRef().size()):
            if not write_value(key, &value.toListRef()[i], role, call, cursor):
                return False
    elif value.isComplexDouble():
        key.push_back(COMPLEX)
        if role != BY_TYPE:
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


cdef inline bint in_key(int role, double number) noexcept:
    if role == EXPONENT:
        return number == 0 or number == 0.5 or number == 1 or number == 2
    return role != BY_TYPE


cdef inline int64_t bits_of(double number) noexcept:
    cdef int64_t bits
    memcpy(&bits, &number, sizeof(bits))
    return bits


cdef inline void write_pair(Key& key, int64_t first, int64_t second) noexcept:
    key.push_back(first)
    key.push_back(second)


cdef inline void write_ints(Key& key, Ints numbers) noexcept:
    cdef size_t i
    key.push_back(numbers.size())
    for i in range(numbers.size()):
        key.push_back(numbers[i])


cdef inline int write_plain(Key& key, const Tensor* tensor) except -1:
    write_pair(key, PLAIN, <int64_t>tensor.scalar_type())
    write_ints(key, tensor.sizes())
    write_ints(key, tensor.strides())
    return 0


cdef void write_bytes(Key& key, const char* data, size_t size) noexcept:
    key.push_back(size)
    cdef size_t start = key.size()
    key.resize(start + (size + 7) // 8)
    memcpy(key.data() + start, data, size)
