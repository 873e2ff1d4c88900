# From torch's mutable DTensorSpec to dtensor-core's Spec, and back.
#
# The fields of a DTensorSpec are immutable, so their addresses say what it holds right now, and a
# spec that was changed in place simply looks like another. A *sighting* maps them to the core Spec.

cdef enum:
    FIELD_COUNT = 5  # the mesh comes first


@cython.final
cdef class Sighting(Entry):
    cdef object spec
    cdef object mesh  # weak
    cdef list fields  # the others, held so that their addresses are not reused


cdef Table sightings = Table()


cdef inline int read_fields(torch_spec, Key& fields) except -1:
    cdef dict attributes = shim.PyObject_GenericGetDict(torch_spec, NULL)
    cdef Py_ssize_t position = 0
    cdef PyObject* value
    while fields.size() < FIELD_COUNT and PyDict_Next(attributes, &position, NULL, &value):
        fields.push_back(<int64_t>value)
    return 0


cdef inline Sighting find_sighting(Key& fields):
    cdef Sighting sighting = <Sighting>sightings.get(fields)
    return sighting if sighting is not None and <int64_t>shim.referent(sighting.mesh) == fields.data()[0] else None


cdef int add_sighting(Key& fields, spec) except -1:
    cdef Sighting sighting = Sighting.__new__(Sighting)
    sighting.fields = [<object><PyObject*>fields.data()[i] for i in range(1, FIELD_COUNT)]
    sighting.mesh = PyWeakref_NewRef(<object><PyObject*>fields.data()[0], None)
    sighting.spec = spec
    return sightings.put(fields, sighting)


cdef inline str identify(PyObject* dtensor, Ref* spec, Ref* mesh):
    """Find the core Spec and the mesh of a DTensor. Return None, or why there can be no plan for it."""
    cdef PyObject* torch_spec = slot(dtensor, SPEC_SLOT)
    cdef Key fields
    if torch_spec == NULL or Py_TYPE(<object>torch_spec) != <PyTypeObject*>TorchSpec:
        return UNKEYABLE
    read_fields(<object>torch_spec, fields)
    cdef Sighting sighting = find_sighting(fields) if fields.size() == FIELD_COUNT else None
    if sighting is None:
        return identify_slowly(<object>torch_spec, spec, mesh)
    spec.set(sighting.spec)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef str identify_slowly(torch_spec, Ref* spec, Ref* mesh):
    cdef Key fields
    # Work on a copy, in case another thread changes the spec meanwhile.
    copy = new_torch_spec(shim.PyObject_GenericGetDict(torch_spec, NULL).copy())
    answer = ask("identify", (copy,))
    if type(answer) is str:
        return answer
    read_fields(copy, fields)
    add_sighting(fields, answer)
    spec.set(answer)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef inline object new_torch_spec(dict attributes):
    torch_spec = shim.PyType_GenericAlloc(<PyTypeObject*>TorchSpec, 0)
    shim.PyObject_GenericSetAttr(torch_spec, "__dict__", attributes)
    return torch_spec


# A DTensorSpec holds its mesh, which a plan must not. So plans refer to them weakly, and this list
# keeps them between calls. Every full garbage collection empties it.
cdef list kept_specs = []


cdef release_specs():
    global kept_specs
    kept_specs = []


def before_collection(phase, info):
    """For gc.callbacks. In Python code, a signal's handler could run here, and its exception would be lost."""
    if info["generation"] == 2 and phase == "start":
        release_specs()


@cython.final
cdef class Output:
    """How to wrap one result."""
    cdef object spec
    cdef vector[int64_t] sizes, strides
    cdef dict attributes  # of a DTensorSpec, less its mesh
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
        if find_sighting(fields) is None:
            add_sighting(fields, self.spec)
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


cdef inline int check_local(local) except -1:
    if not PyObject_TypeCheck(local, shim.tensor_type):
        raise TypeError(f"a DTensor's local tensor must be a tensor, got {type(local).__name__}")
    return 0


cdef inline Output output_for(spec):
    if spec is None:
        return None
    # As _specs.spec_attributes, without running Python.
    cdef dict attributes = (<dict?>planner.layout_attributes(spec.layout)).copy()
    meta = TorchSize(spec.shape), spec.stride, planner.dtype_named(spec.dtype)
    attributes["tensor_meta"] = tuple.__new__(torch_names.TensorMeta, meta)
    return Output.__new__(Output, spec, attributes)


cdef inline void set_slot(PyObject* owner, Py_ssize_t offset, value) noexcept:
    cdef PyObject** place = &slot(owner, offset)
    cdef PyObject* before = place[0]
    Py_INCREF(value)
    place[0] = <PyObject*>value
    Py_XDECREF(before)
