# A program: calls on numbered local tensors, the first of which are its inputs.
#
# The steps of a redistribution are one, and so is what torch's Python was heard to do (listener.py), and what the
# parts of a composite op came to.

cdef struct Use:
    size_t position  # among the arguments
    int value
    bint is_item  # of the list there
    bint is_last


cdef cppclass Instruction:
    const Op* op
    PyObject* callback  # if there is no op. The program's `callbacks` owns it.
    Stack arguments  # None or an empty list where values go
    vector[Use] uses
    vector[int] results  # -1 for one that nothing needs
    bint is_collective, is_view, unless_contiguous  # see `Instruction` in records.py
    # At most one quicker way to make the call, for tensors like those that it was recorded with.
    vector[shim.KnownView] view
    vector[shim.KnownLinear] linear


cdef class Callback:
    """An instruction that is no op, and changes one tensor to another."""
    cdef object function

    cdef int apply(self, Tensor& value, list meshes) except -1:
        (&value)[0] = shim.checked_tensor(call_python(self.function, (shim.THPVariable_Wrap(value),)))
        return 0


cdef class Program:
    """Never changed once finished, since it runs without the GIL."""
    cdef vector[Instruction] instructions
    cdef vector[int] results  # -1 for a missing one
    cdef size_t value_count
    cdef list callbacks

    def __cinit__(self):
        self.callbacks = []

    cdef Instruction* add(self, const Op* op, Callback callback) except NULL:
        """The pointer holds until the next is added."""
        self.callbacks.append(callback)
        self.instructions.resize(self.instructions.size() + 1)
        cdef Instruction* added = &self.instructions.back()
        added.op, added.callback = op, <PyObject*>callback
        added.is_collective = added.is_view = added.unless_contiguous = False
        return added

    cdef int finish(self, vector[int] kept) except -1:
        """Drop unused views, and have each value freed at its last use, but for the results and `kept`."""
        cdef vector[char] needed = vector[char](self.value_count)
        cdef Instruction* call
        cdef Py_ssize_t i, j
        cdef bint has_result
        kept.insert(kept.end(), self.results.begin(), self.results.end())
        for value in kept:
            if value >= 0:
                needed[value] = True
        for i in reversed(range(<Py_ssize_t>self.instructions.size())):
            call, has_result = &self.instructions[i], False
            for j in range(<Py_ssize_t>call.results.size()):
                if call.results[j] >= 0 and not needed[call.results[j]]:
                    call.results[j] = -1
                has_result |= call.results[j] >= 0
            if not has_result:
                call.view.clear()
                call.linear.clear()
            if call.is_view and not has_result:
                self.instructions.erase(self.instructions.begin() + i)
                continue
            for j in reversed(range(<Py_ssize_t>call.uses.size())):
                call.uses[j].is_last = not needed[call.uses[j].value]
                needed[call.uses[j].value] = True
        return 0

    @cython.final
    cdef int run(self, vector[Tensor]& values, list meshes=None, bint wait=True) except -1:
        """`values` comes with the inputs. Return whether a collective may still be writing to the result."""
        cdef shim.ReusedStack stack
        cdef bint in_flight = False
        cdef Instruction* call
        cdef size_t i
        values.resize(self.value_count)
        with nogil:
            for i in range(self.instructions.size()):
                call = &self.instructions[i]
                if run_without_dispatcher(call, values):
                    continue
                if in_flight and not call.is_view:
                    wait_in_place(values[call.uses[0].value], stack)
                in_flight = call.is_collective or (in_flight and call.is_view)
                stack.assign(call.arguments.begin(), call.arguments.end())
                put_values(call, values, stack)
                if call.op != NULL:
                    call.op.callBoxed(&stack)
                else:
                    with gil:
                        (<Callback>call.callback).apply(stack[0].toTensor(), meshes)
                shim.take_results(stack, call.results, values)
            if in_flight and wait:
                wait_in_place(values[self.results[0]], stack)
        return in_flight and not wait


cdef inline bint run_without_dispatcher(Instruction* call, vector[Tensor]& values) except -1 nogil:
    cdef size_t i
    if not call.view.empty() and call.view[0].fits(values[call.uses[0].value]):
        values[call.results[0]] = call.view[0].of(values[call.uses[0].value])
    elif not call.linear.empty() and call.linear[0].fits(values[call.uses[0].value], values[call.uses[1].value]):
        values[call.results[0]] = call.linear[0].of(values[call.uses[0].value], values[call.uses[1].value])
    elif call.unless_contiguous and values[call.uses[0].value].is_contiguous():
        values[call.results[0]] = values[call.uses[0].value]
    else:
        return False
    for i in range(call.uses.size()):
        if call.uses[i].is_last:
            values[call.uses[i].value] = Tensor()
    return True


cdef inline int put_values(Instruction* call, vector[Tensor]& values, Stack& stack) except -1 nogil:
    cdef Use* use
    cdef size_t i
    for i in range(call.uses.size()):
        use = &call.uses[i]
        if not use.is_item:
            stack[use.position] = shim.value_from(values[use.value], use.is_last)
            continue
        if i == 0 or call.uses[i - 1].position != use.position:
            stack[use.position] = shim.empty_list_like(stack[use.position])
        shim.append(stack[use.position], shim.value_from(values[use.value], use.is_last))
    return 0


cdef inline int wait_in_place(Tensor& value, Stack& stack) except -1 nogil:
    stack.push_back(IValue(move(value)))
    wait_op.callBoxed(&stack)
    (&value)[0] = move(stack[0].toTensor())
    stack.clear()
    return 0


cdef Program read_program(record):
    """From a `Program` of records.py."""
    cdef Program program = Program.__new__(Program)
    cdef Instruction* call
    cdef Callback callback
    program.value_count, program.results = record.input_count, record.results
    for given in record.instructions:
        if isinstance(given.op, torch_names.Op):
            call = program.add(handle_of(given.op), None)
        else:
            callback = Callback.__new__(Callback)
            callback.function = given.op
            call = program.add(NULL, callback)
        call.is_collective, call.is_view = given.is_collective, given.is_view
        call.unless_contiguous, uses = given.unless_contiguous, dict(given.uses)
        for position, constant in enumerate(given.arguments):
            used = uses.get(position)
            if used is None:
                call.arguments.push_back(shim.to_constant(call.op[0], position, constant))
                continue
            call.arguments.push_back(shim.list_for(call.op[0], position) if type(used) is tuple else IValue())
            for value in used if type(used) is tuple else (used,):
                call.uses.push_back(Use(position, value, type(used) is tuple, False))
        for _ in range(given.result_count):
            call.results.push_back(program.value_count)
            program.value_count += 1
    program.finish(vector[int]())
    return program
