# Repeating the ops that some Python of torch's came to (see _planning/scripts.py).

cdef cppclass ScriptUse:
    size_t position
    vector[int64_t] values
    bint is_list


cdef cppclass Line:
    const Op* op  # null to take the tensor out of an async tensor
    Stack arguments
    vector[ScriptUse] uses
    vector[int64_t] last_uses


@cython.final
cdef class Script:
    """Never changed once made, since it runs without the GIL."""
    cdef vector[Line] lines
    cdef vector[int64_t] results

    def __cinit__(self, record):
        cdef Line* line
        cdef size_t i
        self.results = record.results
        self.lines.resize(len(record.lines))
        for i, given in enumerate(record.lines):
            line, uses = &self.lines[i], dict(given.uses)
            line.op, line.last_uses = <const Op*>NULL if given.op is None else handle_of(given.op), given.last_uses
            for position, constant in enumerate(given.arguments):
                if position not in uses:
                    line.arguments.push_back(shim.to_constant(line.op[0], position, constant))
                    continue
                line.uses.resize(line.uses.size() + 1)
                line.uses.back().position, line.uses.back().is_list = position, type(uses[position]) is tuple
                line.uses.back().values = uses[position] if line.uses.back().is_list else (uses[position],)
                line.arguments.push_back(shim.list_for(line.op[0], position) if line.uses.back().is_list else IValue())

    cdef int run(self, Stack& values) except -1:
        """From the inputs to the results."""
        cdef Stack results
        cdef size_t i
        with nogil:
            self.run_lines(values)
        for i in range(self.results.size()):
            results.push_back(values.at(self.results[i]))
        values.swap(results)
        return 0

    cdef int run_lines(self, Stack& values) except -1 nogil:
        cdef Stack stack
        cdef Line* line
        cdef size_t i, j
        for i in range(self.lines.size()):
            line = &self.lines[i]
            stack.assign(line.arguments.begin(), line.arguments.end())
            for j in range(line.uses.size()):
                put_values(stack[line.uses[j].position], &line.uses[j], values)
            for j in range(line.last_uses.size()):
                values[line.last_uses[j]] = IValue()
            if line.op != NULL:
                line.op.callBoxed(&stack)
            else:
                with gil:
                    look_inside(stack[0])
            shim.append_results(values, stack)
        return 0


cdef inline int put_values(IValue& argument, ScriptUse* use, Stack& values) except -1 nogil:
    cdef size_t i
    if not use.is_list:
        (&argument)[0] = values.at(use.values[0])
        return 0
    (&argument)[0] = shim.empty_list_like(argument)
    for i in range(use.values.size()):
        shim.append(argument, IValue(values.at(use.values[i])))
    return 0


cdef int look_inside(IValue& value) except -1:
    cdef PyObject* wrapper = object_of(value.toTensor()) if value.isTensor() else <PyObject*>NULL
    if is_async(wrapper):
        (&value)[0] = IValue(tensor_of(slot(wrapper, ELEM_SLOT)))
    return 0
