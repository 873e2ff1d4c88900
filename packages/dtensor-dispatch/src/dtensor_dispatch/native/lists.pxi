# _foreach_ and fused ops. Each place in their lists has a plan of its own, so equal parameters share
# one, and the local op is still called once.

cdef int serve_lists(Site site, const Op& op, Call* call, Stack* stack) except -1:
    cdef shim.ProfilerRange profiled
    cdef Py_ssize_t element, length = common_length(call)
    cdef bint moves = False
    cdef Plan plan
    cdef Stack local
    if length == 0:
        return site.tally.decline("the lists differ in length, or have gaps")

    outputs, meshes = [], []
    for element in range(length):
        plan = find_plan(site, op, call, element)
        refusal = refusal_of(plan)
        if refusal is None and (plan.decomposes or plan.local_op != NULL or not plan.rewrites.empty()):
            refusal = "torch would run another call on the local tensors"
        if refusal is not None:
            return site.tally.decline(refusal)
        if plan.moves:
            # As on stock, the first element decides for a tensor that all of them use.
            choose_moves(plan, call, mesh_of_chosen(call), element > 0)
            moves = True
        if plan.outputs:
            outputs.append(plan.outputs[0])
            meshes.append(mesh_of_chosen(call))

    site.tally.count(CACHED)
    profiled.enter("PythonSubclass")
    if moves:
        run_moves(site, call)
    unwrap(call, local)
    shim.call_without_gil(op, &local)
    count_writes(site, call)
    if outputs and not (
        local.size() == 1 and local[0].isList() and <Py_ssize_t>local[0].toListRef().size() == len(outputs) == length
    ):
        raise RuntimeError(f"{site.op} gave this rank another number of results than its sharding rule expects")
    for element in range(len(outputs)):
        wrap_result(shim.item(local[0], element), <Output>outputs[element], meshes[element], NULL, NULL)
    replace_arguments(stack, call.count, local)
    return 1


cdef Py_ssize_t common_length(Call* call) noexcept:
    """The length of the lists that are not empty, or 0 if they have none in common."""
    cdef size_t i, size, end, operands, length = 0
    cdef bint holds_tensors
    for i in range(call.count):
        size = call.arguments[i].toListRef().size() if call.arguments[i].isList() else 0
        if size:
            end = call.first_operand[i + 1] if i + 1 < call.count else call.operands.size()
            operands = end - call.first_operand[i]
            holds_tensors = operands != 0 or call.arguments[i].toListRef()[0].isTensor()
            if (length and size != length) or (holds_tensors and operands != size):
                return 0
            length = size
    return length


cdef int count_writes(Site site, Call* call) except -1:
    """torch bumps version counters inside these kernels, where it sees only the local tensors."""
    cdef size_t i, j
    cdef Operand* operand
    for j in range(site.unversioned.size()):
        for i in range(call.first_operand[site.unversioned[j]], call.operands.size()):
            operand = &call.operands[i]
            if operand.argument != site.unversioned[j]:
                break
            if operand.dtensor != NULL and not tensor_of(operand.dtensor).is_inference():
                tensor_of(operand.dtensor).unsafeGetTensorImpl().bump_version()
    return 0
