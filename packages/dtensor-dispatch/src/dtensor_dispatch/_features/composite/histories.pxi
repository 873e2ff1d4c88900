# Giving a composite op's result its autograd node, and getting back what that saved.
#
# One call has more nodes in two cases, each of which starts the derivative from a value of its own: for the base of
# a result that is a view, and for a saved value in a backward that is itself recorded. Stock would add their
# gradients up between two parts. So when several run in one backward, each hands its gradient to the last.

@cython.final
@cython.no_gc
cdef class History:
    """What a node knows of its forward, apart from tensors."""
    cdef fusing.CompositeNode* node  # null once that is freed
    cdef CompositePlan plan
    cdef list meshes  # of the inputs
    cdef int start  # the value whose gradient the node is given
    cdef bint has_saved
    cdef Spot spot  # in the user's code
    cdef int input_edge  # with merged collectives, one that leads to a boundary call that nothing else uses; or -1
    cdef list later_plans  # of the boundary calls that this value then went through
    cdef tuple successors  # the Histories that it hands its gradient to if they run, the last one first
    cdef PyObject* of_view  # another such: for a base, its view's, which owns this one; or null
    cdef list siblings  # weak. If its derivative has forks, all the nodes of the call, of which any may be the last.
    cdef object __weakref__
    # For a successor, by the id of a backward.
    cdef dict handed  # gradients by value
    cdef set finished

    def __dealloc__(self):
        if self.successors and (<History>self.successors[0]).of_view == <PyObject*>self:
            (<History>self.successors[0]).of_view = NULL

    cdef inline object mesh_of(self, int value):
        return self.meshes[self.plan.tape.mesh_inputs[value]]

    cdef inline list needed_edges(self):
        return [self.node.task_should_compute_output(i) for i in range(self.node.num_outputs())]

    cdef History for_other_node(self, int start):
        """Of a node that runs before this one."""
        self.expect_gradients()
        cdef History other = new_history(self.plan, self.meshes, start)
        other.successors, other.spot = (*self.successors, self), self.spot
        return other

    cdef inline int expect_gradients(self) except -1:
        if self.finished is None:
            self.handed, self.finished = {}, set()
        return 0

    cdef inline bint hand_over(self, Tensor& grad, dict handed) except -1:
        """Whether another node of this call is still to run, and has taken these on."""
        cdef History other
        others = self.successors + (<History>self.of_view,) if self.of_view else self.successors
        if self.siblings is not None:
            others = (*others, *filter(None, [sibling() for sibling in self.siblings]))
        for other in others:
            if other.node != NULL and other.node.is_scheduled() and shim.current_backward() not in other.finished:
                for value, given in (handed or {}).items():
                    other.accept(value, given)
                if grad.defined():
                    other.accept(self.start, shim.THPVariable_Wrap(move(grad)))
                return True
        return False

    cdef int accept(self, value, grad) except -1:
        grads = self.handed.setdefault(shim.current_backward(), {})
        grads[value] = grads[value] + grad if value in grads else grad
        return 0

    cdef inline dict take_handed(self):
        if self.finished is None:
            return None
        self.finished.add(shim.current_backward())
        return self.handed.pop(shim.current_backward(), None)


cdef inline History new_history(CompositePlan plan, list meshes, int start):
    cdef History history = History.__new__(History)
    history.plan, history.meshes, history.start, history.later_plans, history.successors = plan, meshes, start, [], ()
    history.input_edge = -1
    return history


cdef int add_node(History history, list inputs, vector[Tensor]& values, Unwrapped result) except -1:
    cdef CompositePlan plan = history.plan
    cdef vector[shim.Edge] edges
    cdef Tensor local, source
    cdef Unwrapped given
    cdef size_t i
    edges.reserve(plan.edges.size())
    for i in range(plan.edges.size()):
        edges.push_back((<Unwrapped>inputs[plan.edges[i]]).edge())
    result.node = fusing.composite_node(move(edges), fusing.next_sequence_nr(), history, &history.node)
    result.later_plans, history.has_saved, history.spot = history.later_plans, True, users_spot()
    if merging is not None:
        history.input_edge = edge_to_own_input(history, inputs[0])
    for i in range(plan.saved.size()):
        given = None if plan.saved_sources[i] < 0 else <Unwrapped>inputs[plan.saved_sources[i]]
        source = shim.checked_tensor(None if given is None else given.dtensor)
        if plan.saved[i] != plan.saved_sources[i]:
            local = values[plan.saved[i]]
        else:  # as on stock, the backward gets the local tensor that a saved DTensor has by then
            local = shim.checked_tensor(None if source.defined() else given.own_local())
        history.node.save(local, source)
    return 0


cdef int add_view_node(History of_base, view) except -1:
    """The graph leads to the base's node only once the view has been written to."""
    cdef History history = of_base.for_other_node(of_base.plan.tape.results[0])
    cdef shim.PendingNode node = fusing.composite_node(
        of_base.node.next_edges(), fusing.next_sequence_nr(), history, &history.node
    )
    history.node.share_saved(of_base.node[0])
    history.has_saved, history.input_edge = True, of_base.input_edge
    # If the view was also used on another thread, the engine may reach the base's node first.
    of_base.of_view = <PyObject*>history
    history.expect_gradients()
    node.attach(tensor_of(<PyObject*>view))
    return 0


cdef list saved_dtensors(History history, vector[Tensor]& locals_, vector[Tensor]& sources, bint in_graph):
    cdef Output output
    cdef size_t i
    found = []
    for i in range(locals_.size()):
        if not locals_[i].defined():
            found.append(shim.THPVariable_Wrap(sources[i]))
            continue
        value, output = history.plan.saved[i], <Output>history.plan.saved_outputs[i]
        dtensor = output.wrap(shim.THPVariable_Wrap(locals_[i]), output.shared_spec(history.mesh_of(value)))
        if in_graph and sources[i].defined():
            fusing.share_version(tensor_of(<PyObject*>dtensor), sources[i])
        if in_graph and value in history.plan.derivative.differentiable:
            put_back_in_graph(history, value, dtensor)
        found.append(dtensor)
    return found


cdef int put_back_in_graph(History history, int value, dtensor) except -1:
    cdef size_t edge = history.plan.derivative.saved_edges[value]
    cdef vector[shim.Edge] edges
    if history.plan.edges.at(edge) == value:
        fusing.set_gradient_edge(tensor_of(<PyObject*>dtensor), history.node.next_edges()[edge])
        return 0
    cdef bint has_forks = history.plan.derivative.has_forks
    if has_forks:
        edges = history.node.next_edges()
    else:
        edges.resize(history.node.num_outputs())
        edges[edge] = history.node.next_edges()[edge]
    cdef History other = history.for_other_node(value)
    # The engine then takes it up about when it would the nodes that made the value.
    cdef shim.PendingNode node = fusing.composite_node(edges, history.node.sequence_nr() + 1, other, &other.node)
    if has_forks:
        join_siblings(history, other)
    node.attach(tensor_of(<PyObject*>dtensor))
    return 0


cdef int join_siblings(History history, History other) except -1:
    """The way back from such a value leads through others, and needs what was saved."""
    other.node.share_saved(history.node[0])
    other.has_saved = True
    other.expect_gradients()
    if history.siblings is None:
        history.siblings = [PyWeakref_NewRef(history, None)]
    other.siblings = history.siblings
    other.siblings[:] = [sibling for sibling in other.siblings if sibling() is not None]
    other.siblings.append(PyWeakref_NewRef(other, None))
    return 0
