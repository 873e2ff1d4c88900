# What a composite op's autograd node runs. For each layout of the gradient, the first backward runs the DTensor ops
# that the nodes of the parts would have, and later ones run their tape.

cdef Counters composite_backward_counters = counters_for("composite backward")


@cython.final
cdef class History:
    """What a node knows of its forward, apart from tensors."""
    cdef CompositePlan plan
    cdef list meshes  # of the inputs
    cdef list later_plans  # of the boundary calls that the result then went through
    cdef list linked  # the saved values that a recorded backward has made into further results of the node

    cdef inline object mesh_of(self, int value):
        return self.meshes[self.plan.tape.mesh_inputs[value]]

    cdef inline object result_mesh(self):
        return self.mesh_of(self.plan.tape.results[0])


@cython.final
cdef class BackwardTape(CacheEntry):
    cdef object spec  # of the gradient, held so that the address in the key is not reused
    cdef Tape tape


cdef int add_node(CompositePlan plan, list inputs, list meshes, vector[Tensor]& values, Unwrapped result) except -1:
    cdef History history = History.__new__(History)
    cdef vector[fusing.Edge] edges
    cdef size_t i
    history.plan, history.meshes = plan, meshes
    result.later_plans = history.later_plans = []
    edges.reserve(plan.edges.size())
    for i in range(plan.edges.size()):
        edges.push_back((<Unwrapped>inputs[plan.edges[i]]).edge())
    cdef fusing.CompositeNode* node = fusing.make_composite_node(result.node, edges, history)
    for i in range(plan.saved.size()):
        if plan.saved[i] == plan.saved_sources[i]:
            values[plan.saved[i]] = shim.checked_tensor((<Unwrapped>inputs[plan.saved[i]]).own_local())
        source = None if plan.saved_sources[i] < 0 else (<Unwrapped>inputs[plan.saved_sources[i]]).dtensor
        node.save(values[plan.saved[i]], <Tensor*>NULL if source is None else &tensor_of(<PyObject*>source))
    return 0


cdef int composite_backward(kept, fusing.CompositeNode* node, vector[Tensor]& grads, vector[Tensor]& results) except -1:
    cdef History history = <History>kept
    cdef shim.OneCall one_call
    cdef Key key
    cdef size_t i
    further = {history.linked[i - 1]: shim.THPVariable_Wrap(move(grads[i]))
               for i in range(1, grads.size()) if grads[i].defined()} if grads.size() > 1 else None
    if not (grads[0].defined() or further):
        if not (shim.to_local_fills_gradient and ends_with_to_local(history)):
            return 0
        grads[0] = node.zeros_for_gradient()
    reason = reason_against_backward_tape(further)
    if reason is None:
        one_call.enter()
        composite_backward_counters.count(HIT)
    grad = shim.THPVariable_Wrap(move(grads[0]))
    for forward in reversed(history.later_plans):
        grad = None if grad is None else pass_back(<BoundaryPlan>forward, history.result_mesh(), grad)

    cdef Unwrapped value = None
    cdef BackwardTape known = None
    if reason is None:
        value = take_input(grad)
        write_pair(key, COMPOSITE_BACKWARD_KEY, history.plan.serial)
        write_thread_state(key)
        for i in range(results.size()):
            key.push_back(node.task_should_compute_output(i))
        reason = write_input(key, value)
    if reason is None:
        known = <BackwardTape>plans.get(key)
        reason = None if known is None else known.tape.reason_against_now()
    if reason is None and known is not None:
        grad = None
        return replay_backward(known.tape, history, node, value, results)

    given = further or {}
    if grad is not None:
        given[history.plan.derivative.result] = wrapped(grad)
    if reason is not None:
        if shim.switched_on:
            composite_backward_counters.take_apart(reason)
        grad = value = None
        return run_derivative(history, node, given, None, results)
    known = BackwardTape.__new__(BackwardTape)
    known.spec = value.spec
    cdef Recording recording = Recording(False)
    cdef int64_t began = epoch
    recording.add_input(value)
    grad = value = None
    run_derivative(history, node, given, recording, results)
    if not recording.end_with(results):
        return composite_backward_counters.take_apart(NOT_RECORDED)
    known.tape = recording.finish(vector[int]())
    return plans.put(key, known) if began == epoch else 0


cdef inline str reason_against_backward_tape(dict further):
    if not shim.switched_on or current_recording() is not None:
        return NOT_RECORDED
    if grad_mode() or further:
        return "the backward is itself being recorded, or is part of a double backward"
    return reason_against_fusing(False)


cdef inline bint ends_with_to_local(History history) except -1:
    later = history.later_plans
    return bool(later) and (<BoundaryPlan>later[len(later) - 1]).direction == shim.TO_LOCAL


cdef int replay_backward(
    Tape tape, History history, fusing.CompositeNode* node, Unwrapped grad, vector[Tensor]& results
) except -1:
    cdef vector[Tensor] values, sources
    cdef size_t i
    values.reserve(tape.mesh_inputs.size())
    values.push_back(tensor_of(<PyObject*>grad.local))
    node.unpack(values, sources)
    meshes = [grad.mesh]
    for i in range(history.plan.saved.size()):
        meshes.append(history.mesh_of(history.plan.saved[i]))
    if verifying:
        tape.verify(meshes)
    # From here on, only `values` holds the gradient and the saved tensors.
    grad.local = grad.dtensor = None
    sources.clear()
    node.release_if_last_run()
    tape.run(values, meshes)
    for i in range(results.size()):
        results[i] = shim.checked_tensor(wrapped(tape.take_result(i, values, meshes)))
    return 0


cdef int run_derivative(
    History history, fusing.CompositeNode* node, dict grads, Recording recording, vector[Tensor]& results
) except -1:
    """By ops on DTensors, which `recording` hears unless it is None."""
    cdef size_t i
    derivative = history.plan.derivative
    saved = dict(zip(derivative.saved, saved_dtensors(history, node, grad_mode())))
    node.release_if_last_run()
    if recording is not None:
        for value in derivative.saved:
            recording.add_input(take_input(saved[value]))
        recording.start()
    try:
        found = call_python(apply_derivative, (derivative, grads, saved, needed_edges(node)))
    finally:
        if recording is not None:
            recording.stop()
    for i in range(results.size()):
        results[i] = shim.checked_tensor(found[i])
    return 0


cdef list needed_edges(fusing.CompositeNode* node):
    return [node.task_should_compute_output(i) for i in range(node.num_outputs())]


cdef list saved_dtensors(History history, fusing.CompositeNode* node, bint in_graph):
    cdef CompositePlan plan = history.plan
    cdef vector[Tensor] locals_, sources
    cdef Output output
    cdef size_t i
    node.unpack(locals_, sources)
    found = []
    for i in range(locals_.size()):
        value, output = plan.saved[i], <Output>plan.saved_outputs[i]
        if in_graph and value == plan.saved_sources[i] and sources[i].defined():
            found.append(shim.THPVariable_Wrap(sources[i]))
            continue
        dtensor = output.wrap(shim.THPVariable_Wrap(locals_[i]), output.shared_spec(history.mesh_of(value)))
        if in_graph and sources[i].defined():
            fusing.share_version(tensor_of(<PyObject*>dtensor), sources[i])
        if in_graph and value in plan.derivative.differentiable:
            link_saved(history, node, value, dtensor)
        found.append(dtensor)
    return found


cdef int link_saved(History history, fusing.CompositeNode* node, value, dtensor) except -1:
    """The gradient of a value between two parts comes back to this node, which adds it where stock would."""
    edges = history.plan.derivative.edges
    if value in edges:
        node.link_to_edge(tensor_of(<PyObject*>dtensor), edges.index(value))
        return 0
    if history.linked is None:
        history.linked = []
    if value not in history.linked:
        history.linked.append(value)
    node.link_to_self(tensor_of(<PyObject*>dtensor), history.linked.index(value) + 1)
    return 0


cdef object composite_context(kept, fusing.CompositeNode* node, vector[Tensor]& saved):
    cdef History history = <History>kept
    for dtensor in saved_dtensors(history, node, False):
        saved.push_back(tensor_of(<PyObject*>dtensor))
    later = [stock_context(forward, history.result_mesh()) for forward in history.later_plans]
    arguments = history.plan.derivative, later, history.linked or [], needed_edges(node)
    return call_python(traced_derivative, arguments)
