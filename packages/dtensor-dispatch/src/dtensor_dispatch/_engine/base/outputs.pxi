# Wrapping a local result as a DTensor.

@cython.final
cdef class Output:
    """How to wrap one result."""
    cdef object spec
    cdef vector[int64_t] sizes, strides
    cdef dict attributes  # the `__dict__` of a DTensorSpec, less its mesh
    cdef object shared  # weak: the DTensorSpec of earlier results
    cdef int64_t shared_fields[FIELD_COUNT]
    cdef uint64_t shared_version  # of its attributes, when they were last seen to be those fields

    def __cinit__(self, spec, dict attributes):
        # Item by item, since a copy would share its keys, and so have no version (see contents_version).
        self.spec, self.attributes = spec, {name: value for name, value in attributes.items()}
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
        cdef PyObject* earlier = <PyObject*>NULL if self.shared is None else shim.referent(self.shared)
        if earlier != NULL and self.shared_fields[0] == <int64_t><PyObject*>mesh:
            torch_spec = <object>earlier
            if self.is_unchanged(torch_spec):
                return torch_spec
        return self.share_anew(mesh)

    cdef inline bint is_unchanged(self, torch_spec) except -1:
        cdef Key fields
        cdef uint64_t version = shim.attributes_version(torch_spec)
        if version == 0 or version != self.shared_version:
            read_fields(torch_spec, fields)
            fields.resize(FIELD_COUNT)
            if memcmp(fields.data(), self.shared_fields, sizeof(self.shared_fields)):
                return False
            self.shared_version = version
        return True

    cdef object share_anew(self, mesh):
        cdef Key fields
        cdef int i
        torch_spec = self.fresh_spec(mesh)
        if len(kept_specs) >= plans.limit:
            release_specs()
        kept_specs.append(torch_spec)
        weak = PyWeakref_NewRef(torch_spec, None)
        read_fields(torch_spec, fields)
        for i in range(FIELD_COUNT):
            self.shared_fields[i] = fields.data()[i]
        self.shared, self.shared_version = weak, 0
        return torch_spec

    cdef inline object wrap(self, local, torch_spec, const Tensor* base=NULL, const Tensor* storage_owner=NULL):
        return new_dtensor(local, torch_spec, Ints(self.sizes), Ints(self.strides), base, storage_owner)


cdef inline object new_dtensor(
    local, torch_spec, Ints sizes, Ints strides, const Tensor* base=NULL, const Tensor* storage_owner=NULL
):
    check_local(local)
    dtensor = shim.new_wrapper(shim.dtensor_type, tensor_of(<PyObject*>local), sizes, strides, base, storage_owner)
    set_slot(<PyObject*>dtensor, LOCAL_SLOT, local)
    set_slot(<PyObject*>dtensor, SPEC_SLOT, torch_spec)
    return dtensor


cdef inline Output output_for(spec, attributes):
    return None if spec is None else Output.__new__(Output, spec, attributes)
