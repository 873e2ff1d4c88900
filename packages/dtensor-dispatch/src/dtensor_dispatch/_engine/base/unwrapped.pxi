# A DTensor that may not have been made yet. One step of a layer passes it to the next with no wrapper in between.

@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Unwrapped:
    cdef object local, spec, mesh
    cdef object dtensor  # once there is one
    cdef str refusal  # why no plan may take it; then its spec and its mesh may be missing
    # Until there is a DTensor.
    cdef Output output
    cdef bint shares_spec  # with other results of the same plan
    cdef bint owes_view  # `local` is still the user's tensor, of which from_local has put off making a view
    cdef shim.PendingNode node
    cdef list later_plans  # if that is a composite op's node, the boundary plans whose backward it runs too

    cdef inline object wrap(self):
        if self.dtensor is None:
            torch_spec = self.output.shared_spec(self.mesh) if self.shares_spec else self.output.fresh_spec(self.mesh)
            self.wrap_with(torch_spec)
        return self.dtensor

    cdef inline object wrap_with(self, torch_spec):
        self.dtensor = self.output.wrap(self.own_local(), torch_spec)
        self.node.attach(tensor_of(<PyObject*>self.dtensor))
        self.later_plans = None
        return self.dtensor

    cdef inline object own_local(self):
        """For whoever keeps it, and must not see the user change its shape or its storage."""
        if self.owes_view:
            self.local, self.owes_view = view_of(self.local), False
        return self.local

    cdef inline bint requires_grad(self) noexcept:
        return self.node.exists() if self.dtensor is None else tensor_of(<PyObject*>self.dtensor).requires_grad()

    cdef inline shim.Edge edge(self) except *:
        """For the one node that takes it."""
        if self.dtensor is None:
            return self.node.edge(tensor_of(<PyObject*>self.local), Ints(self.output.sizes))
        return shim.edge_from(tensor_of(<PyObject*>self.dtensor))


cdef inline Unwrapped result_of(Output output, local, mesh, bint shares_spec=False):
    cdef Unwrapped result = Unwrapped.__new__(Unwrapped)
    result.output, result.spec, result.local, result.mesh = output, output.spec, local, mesh
    result.shares_spec = shares_spec
    if not can_be_local(<PyObject*>local):
        result.refusal = ODD_LOCAL
    elif is_stale(<PyObject*>local):
        result.refusal = STALE
    return result


cdef inline object wrapped(value):
    """`value` as Python may see it."""
    return (<Unwrapped>value).wrap() if type(value) is Unwrapped else value
