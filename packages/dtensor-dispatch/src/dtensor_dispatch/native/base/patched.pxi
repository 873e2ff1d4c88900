# Noticing that someone has replaced a function of torch's that a replay would go past.
# _runtime/bypassed.py lists them.

cdef str PATCHED = "a function that torch would call has been patched"


@cython.final
cdef class Bypassed:
    """The functions that one kind of replay goes past."""
    cdef list places  # each a namespace and a name
    cdef vector[PyObject*] namespaces  # each once; `places` keeps them alive
    cdef object is_patch
    cdef list judged  # the names and values that `patched` is about
    cdef uint64_t judged_version  # the sum of the namespaces' versions at that time
    cdef bint patched

    def __cinit__(self, list functions, is_patch):
        self.places, self.is_patch = [], is_patch
        for owner, name in functions:
            namespace = <dict>(<PyTypeObject*>owner).tp_dict if isinstance(owner, type) else <dict?>vars(owner)
            self.places.append((namespace, name))
            if find(self.namespaces.begin(), self.namespaces.end(), <PyObject*>namespace) == self.namespaces.end():
                self.namespaces.push_back(<PyObject*>namespace)

    cdef inline bint any_patched(self) except -1:
        cdef uint64_t version = 0
        cdef size_t i
        for i in range(self.namespaces.size()):
            version += shim.dict_version(self.namespaces[i])
        return self.patched if version == self.judged_version else self.judge(version)

    cdef bint judge(self, uint64_t version) except -1:
        values = [(name, namespace.get(name)) for namespace, name in self.places]
        if self.judged is None or any([value is not before for (_, value), (_, before) in zip(values, self.judged)]):
            patched = any([found[1] is not None and call_python(self.is_patch, found) for found in values])
            self.patched, self.judged = patched, values
        self.judged_version = version
        return self.patched


cdef tuple bypassed_forward, bypassed_backward  # by direction
cdef Bypassed bypassed_by_full_tensor, bypassed_by_redistributing, bypassed_by_async, bypassed_by_layers
cdef Bypassed bypassed_by_handlers


cdef int watch_for_patches(dict bypassed, is_patch) except -1:
    global bypassed_forward, bypassed_backward, bypassed_by_full_tensor, bypassed_by_redistributing, bypassed_by_async
    global bypassed_by_layers, bypassed_by_handlers
    by_replay = {replay: Bypassed(functions, is_patch) for replay, functions in bypassed.items()}
    bypassed_forward = tuple([by_replay[name] for name in DIRECTIONS])
    bypassed_backward = tuple([by_replay[f"{name} backward"] for name in DIRECTIONS])
    bypassed_by_full_tensor = by_replay["full_tensor"]
    bypassed_by_redistributing = by_replay["an op that redistributes"]
    bypassed_by_async = by_replay["AsyncCollectiveTensor"]
    bypassed_by_layers = by_replay["a layer"]
    bypassed_by_handlers = by_replay["loss_parallel"]
    return 0
