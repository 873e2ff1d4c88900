# From torch's mutable DTensorSpec to dtensor-core's Spec.
#
# The fields of a DTensorSpec are immutable, so their addresses say what it holds right now, and a
# spec that was changed in place simply looks like another. A KnownSpec maps them to the core Spec.

cdef enum:
    FIELD_COUNT = 5  # the mesh comes first
    SEEN_BITS = 10


@cython.final
cdef class KnownSpec(CacheEntry):
    cdef object spec
    cdef object mesh  # weak
    cdef list fields  # the others, held so that their addresses are not reused


cdef struct SeenSpec:
    # What a DTensorSpec was last identified as, which saves reading its fields again.
    uint64_t version  # of its attributes, which own the mesh
    uint64_t changes  # of known_specs, which owns the spec
    PyObject* spec
    PyObject* mesh


cdef SeenSpec seen_specs[1 << SEEN_BITS]  # by a hash of the version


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
    if torch_spec == NULL or Py_TYPE(<object>torch_spec) != <PyTypeObject*>TorchSpec:
        return UNKEYABLE
    cdef uint64_t version = shim.attributes_version(<object>torch_spec)
    cdef SeenSpec* seen = &seen_specs[version * 0x9E3779B97F4A7C15ULL >> (64 - SEEN_BITS)]
    if version == 0 or seen.version != version or seen.changes != known_specs.changes:
        return identify_by_fields(<object>torch_spec, version, seen, spec, mesh)
    spec.set(<object>seen.spec)
    mesh.set(<object>seen.mesh)
    return None


cdef str identify_by_fields(torch_spec, uint64_t version, SeenSpec* seen, Ref* spec, Ref* mesh):
    cdef Key fields
    cdef uint64_t changes = known_specs.changes  # before the lookup, which may change the table and run Python
    read_fields(torch_spec, fields)
    cdef KnownSpec known = find_known_spec(fields) if fields.size() == FIELD_COUNT else None
    if known is None:
        return identify_slowly(torch_spec, spec, mesh)
    seen[0] = SeenSpec(version, changes, <PyObject*>known.spec, <PyObject*>fields.data()[0])
    spec.set(known.spec)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef str identify_slowly(torch_spec, Ref* spec, Ref* mesh):
    cdef Key fields
    # Work on a copy, in case another thread changes the spec meanwhile.
    copy = new_torch_spec(shim.PyObject_GenericGetDict(torch_spec, NULL).copy())
    answer = ask_planner(planner.identify, (copy,))
    if isinstance(answer, str):
        return text_of(answer)
    read_fields(copy, fields)
    remember_spec(fields, answer)
    spec.set(answer)
    mesh.set(<object><PyObject*>fields.data()[0])
    return None


cdef inline object new_torch_spec(dict attributes):
    torch_spec = shim.PyType_GenericAlloc(<PyTypeObject*>TorchSpec, 0)
    shim.PyObject_GenericSetAttr(torch_spec, "__dict__", attributes)
    return torch_spec
