# Wrapping a local result as a DTensor.

@cython.final
cdef class Output:
    """How to wrap one result."""
    cdef object spec
    cdef vector[int64_t] sizes, strides
    cdef dict attributes  # the `__dict__` of a DTensorSpec, less its mesh
    cdef object shared  # weak: the DTensorSpec of earlier results
    cdef int64_t shared_fields[FIELD_COUNT]

    def __cinit__(self, spec, dict attributes):
        self.spec, self.attributes = spec, attributes
        self.sizes, self.strides = spec.shape, spec.stride

    cdef object fresh_spec(self, mesh):
        cdef Key fields
        cdef dict attributes = self.attributes.copy()
        attributes["mesh"] = mesh
        torch_spec = new_torch_spec(attributes)
        read_fields(torch_spec, fields)
        if find_known_spec(fields) is None:
            remember_spec(fields, self.spec)
        return torch_spec

    cdef inline object shared_spec(self, mesh):
        """The results of one op share a spec, as on stock, until someone changes it."""
        cdef Key fields
        cdef PyObject* earlier = <PyObject*>NULL if self.shared is None else shim.referent(self.shared)
        cdef int i
        if earlier != NULL and self.shared_fields[0] == <int64_t><PyObject*>mesh:
            read_fields(<object>earlier, fields)
            fields.resize(FIELD_COUNT)
            if memcmp(fields.data(), self.shared_fields, sizeof(self.shared_fields)) == 0:
                return <object>earlier
        torch_spec = self.fresh_spec(mesh)
        if len(kept_specs) >= plans.limit:
            release_specs()
        kept_specs.append(torch_spec)
        weak = PyWeakref_NewRef(torch_spec, None)
        fields.resize(0)
        read_fields(torch_spec, fields)
        for i in range(FIELD_COUNT):
            self.shared_fields[i] = fields.data()[i]
        self.shared = weak
        return torch_spec

    cdef inline object wrap(self, local, torch_spec, const Tensor* base=NULL, const Tensor* storage_owner=NULL):
        check_local(local)
        dtensor = shim.new_wrapper(
            shim.dtensor_type, tensor_of(<PyObject*>local), Ints(self.sizes), Ints(self.strides), base, storage_owner
        )
        set_slot(<PyObject*>dtensor, LOCAL_SLOT, local)
        set_slot(<PyObject*>dtensor, SPEC_SLOT, torch_spec)
        return dtensor


cdef inline Output output_for(spec, attributes):
    return None if spec is None else Output.__new__(Output, spec, attributes)
