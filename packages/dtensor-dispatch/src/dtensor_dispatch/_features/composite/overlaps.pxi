# With merged collectives, starting to reduce the gradient of a layer's input before its weight's is computed.
#
# A rank that takes the op apart cannot do so. It is therefore done only where nothing can communicate between the two
# nodes, so that the order of collectives is the same either way.

@cython.final
cdef class Halves:
    """A backward's tape, as what leads to one of its results, and the rest."""
    cdef Tape first, rest

    def __cinit__(self, Program whole not None, int value):
        cdef vector[char] is_needed = vector[char](whole.value_count)
        cdef vector[char] is_first = vector[char](whole.instructions.size())
        cdef vector[int] kept = whole.results
        cdef Tape half
        cdef Py_ssize_t i
        self.first, self.rest, is_needed[value] = Tape(), Tape(), True
        for i in reversed(range(<Py_ssize_t>whole.instructions.size())):
            for result in whole.instructions[i].results:
                is_first[i] |= result >= 0 and is_needed[result]
            for use in whole.instructions[i].uses:
                if is_first[i]:
                    is_needed[use.value] = True
                else:
                    kept.push_back(use.value)
        for i in range(<Py_ssize_t>whole.instructions.size()):
            half = self.first if is_first[i] else self.rest
            half.instructions.push_back(whole.instructions[i])
        self.first.value_count = self.rest.value_count = whole.value_count
        self.first.finish(kept)
        self.rest.finish(whole.results)


cdef int edge_to_own_input(History history, Unwrapped given) except -2:
    """The boundary call must be the last that autograd recorded, so that its node is the next to run."""
    cdef BoundaryCall call
    cdef size_t i
    for i in range(history.plan.edges.size()):
        if history.plan.edges[i] != 0:
            continue
        call = <BoundaryCall>shim.boundary_call(history.node.next_edges()[i])
        if call is not None and call.readers is not None and (given.dtensor is None or call.feeds_one_linear):
            return i if fusing.sequence_nr_of(history.node.next_edges()[i]) + 1 == history.node.sequence_nr() else -1
    return -1


cdef bint can_send_early(History history, Tape tape) except -1:
    cdef size_t i
    cdef Tensor leaf
    if history.input_edge < 0 or merging is None or tape.redistributes or tape.results[history.input_edge] < 0:
        return False
    for i in range(tape.results.size()):
        if <int>i == history.input_edge or tape.results[i] < 0:
            continue
        leaf = fusing.leaf_without_hooks(history.node.next_edges()[i])
        if not leaf.defined():
            return False
        earlier = shim.THPVariable_Wrap(fusing.gradient_of(leaf))  # adding one in another layout would communicate
        if earlier is not None and take_input(earlier).spec is not (<Output>tape.outputs[tape.results[i]]).spec:
            return False
    return True


cdef int play_sending_early(History history, BackwardTape known, vector[Tensor]& values, list meshes) except -1:
    """The input's gradient is taken out of `values`."""
    cdef int value = known.tape.results[history.input_edge]
    cdef BoundaryCall call = <BoundaryCall>shim.boundary_call(history.node.next_edges()[history.input_edge])
    cdef Halves halves = known.halves or Halves(known.tape, value)
    known.halves = halves
    halves.first.play(values, meshes)
    sent = share_to_send(call, wrapped(known.tape.take(value, values, meshes)))
    if sent is not None:
        sent = wrapped(pass_back(call.plan, call.mesh, sent, call, True))
    if call.sent_early is None:
        call.sent_early = {}
    call.sent_early[shim.current_backward()] = sent
    return halves.rest.play(values, meshes)
