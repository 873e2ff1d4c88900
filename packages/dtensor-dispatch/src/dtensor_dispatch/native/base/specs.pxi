# From torch's mutable DTensorSpec to dtensor-core's Spec.
#
# The fields of a DTensorSpec are immutable, so their addresses say what it holds right now, and a
# spec that was changed in place simply looks like another. A KnownSpec maps them to the core Spec.

cdef enum:
    FIELD_COUNT = 5  # the mesh comes first


@cython.final
cdef class KnownSpec(CacheEntry):
    cdef object spec
    cdef object mesh  # weak
    cdef list fields  # the others, held so that their addresses are not reused


cdef inline int read_fields(torch_spec, Key& fields) except -1:
    cdef dict attributes = shim.PyObject_GenericGetDict(torch_spec, NULL)
    cdef Py_ssize_t position = 0
    cdef PyObject* value
    while fields.size() < FIELD_COUNT and PyDict_Next(attributes, &position, NULL, &value):
        fields.push_back(<int64_t>value)
    return 0


cdef inline KnownSpec find_known_spec(Key& fields):
    cdef KnownSpec known = <KnownSpec>known_specs.get(fields)
    return known if known is not None and <int64_t>shim.referent(known.mesh) == fields.data()[0] else None


cdef int remember_spec(Key& fields, spec) except -1:
    cdef KnownSpec known = KnownSpec.__new__(KnownSpec)
    known.fields = [<object><PyObject*>fields.data()[i] for i in range(1, FIELD_COUNT)]
    known.mesh = PyWeakref_NewRef(<object><PyObject*>fields.data()[0], None)
    known.spec = spec
    return known_specs.put(fields, known)


cdef inline str identify(PyObject* dtensor, Ref* spec, Ref* mesh):
    """Find the core Spec and the mesh of a DTensor. Return None, or why there can be no plan for it."""
    cdef PyObject* torch_spec = slot(dtensor, SPEC_SLOT)
    cdef Key fields
    if torch_spec == NULL or Py_TYPE(<object>torch_spec) != <PyTypeObject*>TorchSpec:
        return UNKEYABLE
    read_fields(<object>torch_spec, fields)
    cdef KnownSpec known = find_known_spec(fields) if fields.size() == FIELD_COUNT else None
    if known is None:
        return identify_slowly(<object>torch_spec, spec, mesh)
    spec.set(known.spec)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef str identify_slowly(torch_spec, Ref* spec, Ref* mesh):
    cdef Key fields
    # Work on a copy, in case another thread changes the spec meanwhile.
    copy = new_torch_spec(shim.PyObject_GenericGetDict(torch_spec, NULL).copy())
    answer = call_python(identify_spec, (copy,))
    if type(answer) is str:
        return answer
    read_fields(copy, fields)
    remember_spec(fields, answer)
    spec.set(answer)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef inline object new_torch_spec(dict attributes):
    torch_spec = shim.PyType_GenericAlloc(<PyTypeObject*>TorchSpec, 0)
    shim.PyObject_GenericSetAttr(torch_spec, "__dict__", attributes)
    return torch_spec
