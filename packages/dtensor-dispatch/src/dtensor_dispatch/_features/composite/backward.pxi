# What a composite op's autograd node runs. For each layout of the gradient, the first backward runs the DTensor ops
# that the nodes of the parts would have, and later ones run their tape.

cimport fusing

cdef Counters composite_backward_counters = counters_for("composite backward")


@cython.final
cdef class BackwardTape(CacheEntry):
    cdef list specs  # of its inputs, held so that the addresses in the key are not reused
    cdef Tape tape
    cdef Halves halves  # once they are needed


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class BackwardRun:
    """One run of a node. It lets go of each tensor as it passes it on, so that none lives longer than on stock."""
    cdef History history
    cdef object grad  # which may be Unwrapped, or None
    cdef dict handed  # the gradients of other values
    cdef vector[Tensor] locals_, sources  # what was saved
    # For a tape.
    cdef Key key
    cdef vector[Tensor] values
    cdef list meshes

    cdef str read_inputs(self):
        """Return None, or why no tape can run."""
        cdef History history = self.history
        cdef size_t i
        write_pair(self.key, COMPOSITE_BACKWARD_KEY, history.plan.serial)
        write_thread_state(self.key)
        self.key.push_back(history.start)
        for i in range(history.node.num_outputs()):
            self.key.push_back(history.node.task_should_compute_output(i))
        self.meshes = []
        reason = self.read_input(self.grad)
        for i in range(self.locals_.size()):
            self.key.push_back(self.locals_[i].defined())
            if self.locals_[i].defined():
                if stale_copies and shim.storage_address(self.locals_[i]) in stale_copies:
                    reason = STALE
                self.values.push_back(self.locals_[i])
                self.meshes.append(history.mesh_of(history.plan.saved[i]))
            else:
                reason = reason or self.read_input(shim.THPVariable_Wrap(self.sources[i]))
        return reason

    cdef inline str read_input(self, given):
        cdef Unwrapped value = take_input(given)
        reason = write_input(self.key, value)
        if reason is None:
            self.values.push_back(tensor_of(<PyObject*>value.local))
            self.meshes.append(value.mesh)
        return reason

    cdef inline void let_go(self):
        self.grad = self.handed = None
        self.locals_.clear()
        self.sources.clear()
        self.history.node.release_if_last_run()

    cdef int replay(self, BackwardTape known, vector[Tensor]& results) except -1:
        cdef Tape tape = known.tape
        cdef bint sends_early = can_send_early(self.history, tape)
        cdef size_t i
        self.let_go()
        if sends_early:
            play_sending_early(self.history, known, self.values, self.meshes)
        elif tape.redistributes:
            call_from(self.history.spot, self.play, (tape,))
        else:
            tape.play(self.values, self.meshes)
        for i in range(results.size()):
            if not (sends_early and <int>i == self.history.input_edge):
                results[i] = shim.checked_tensor(wrapped(tape.take(tape.results[i], self.values, self.meshes)))
        return 0

    def play(self, Tape tape not None):
        tape.play(self.values, self.meshes)

    cdef int record(self, vector[Tensor]& results) except -1:
        cdef Recording recording = Recording(False)
        cdef BackwardTape made = BackwardTape.__new__(BackwardTape)
        cdef int64_t began = epoch
        made.specs = recording.specs
        self.run_ops(recording, results)
        if not recording.end_with(results):
            return composite_backward_counters.take_apart(NOT_RECORDED)
        made.tape = recording.tape
        made.tape.finish(vector[int]())
        return plans.put(self.key, made) if began == epoch else 0

    cdef int run_ops(self, Recording recording, vector[Tensor]& results) except -1:
        """On DTensors. `recording` hears them, unless it is None."""
        cdef size_t i
        derivative, grads = self.history.plan.derivative, self.handed or {}
        saved = dict(zip(derivative.saved, saved_dtensors(self.history, self.locals_, self.sources, grad_mode())))
        if self.grad is not None:
            start, grad = self.history.start, wrapped(self.grad)
            grads[start] = grads[start] + grad if start in grads else grad
            grad = None
        self.values.clear()
        self.let_go()
        if recording is not None:
            recording.add_inputs([take_input(given) for given in (*grads.values(), *saved.values())])
            recording.start()
        try:
            arguments = composite_planner.apply_derivative, derivative, grads, saved, self.history.needed_edges()
            found = call_from(self.history.spot, call_without_dynamo, arguments)
        finally:
            if recording is not None:
                recording.stop()
        for i in range(results.size()):
            results[i] = shim.checked_tensor(found[i])
        return 0


cdef int composite_backward(kept, vector[Tensor]& grads, vector[Tensor]& results) except -1:
    cdef History history = <History>kept
    cdef shim.OneCall one_call
    cdef BackwardRun run = BackwardRun.__new__(BackwardRun)
    run.history, run.handed = history, history.take_handed()
    if not grads[0].defined() and shim.to_local_fills_gradient and ends_with_to_local(history):
        grads[0] = history.node.zeros_for_gradient()
    if not (run.handed or grads[0].defined()) or history.hand_over(grads[0], run.handed):
        return 0
    reason = reason_against_backward_tape(run)
    if reason is None:
        one_call.enter()
        composite_backward_counters.count(HIT)
    run.grad = shim.THPVariable_Wrap(move(grads[0]))
    for forward in reversed(history.later_plans):
        if run.grad is not None:
            run.grad = pass_back(<BoundaryPlan>forward, history.mesh_of(history.start), run.grad)
    history.node.unpack(run.locals_, run.sources)

    reason = reason or run.read_inputs()
    cdef BackwardTape known = <BackwardTape>plans.get(run.key) if reason is None else None
    if known is not None:
        reason = known.tape.reason_against_now()
    if reason is None:
        return run.record(results) if known is None else run.replay(known, results)
    if shim.switched_on:
        composite_backward_counters.take_apart(reason)
    return run.run_ops(None, results)


cdef inline str reason_against_backward_tape(BackwardRun run):
    if not shim.switched_on or current_recorder() is not None:
        return NOT_RECORDED
    if grad_mode() or not run.history.has_saved:
        return IN_DOUBLE_BACKWARD
    if run.handed:
        return INNER_GRADIENT
    return reason_against_fusing(False)


cdef inline bint ends_with_to_local(History history) except -1:
    later = history.later_plans
    return bool(later) and (<BoundaryPlan>later[len(later) - 1]).direction == shim.TO_LOCAL


cdef object composite_context(kept, vector[Tensor]& saved):
    cdef History history = <History>kept
    cdef vector[Tensor] locals_, sources
    history.node.unpack(locals_, sources)
    for dtensor in saved_dtensors(history, locals_, sources, False):
        saved.push_back(tensor_of(<PyObject*>dtensor))
    later = [stock_context(forward, history.mesh_of(history.start)) for forward in history.later_plans]
    arguments = history.plan.derivative, history.start, later, history.needed_edges()
    return call_python(composite_planner.traced_context, arguments)
