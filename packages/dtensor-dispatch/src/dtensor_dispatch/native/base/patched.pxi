# Noticing that someone has replaced a function of torch's that a replay would go past.
# _runtime/bypassed.py lists them.

cdef str PATCHED = "a function that torch would call has been patched"


@cython.final
cdef class Bypassed:
    cdef dict namespace
    cdef str name
    cdef Py_hash_t name_hash
    cdef object judge  # says whether a value is a patch
    cdef object judged  # the value that `patched` is about; None if the namespace had none
    cdef bint patched

    def __cinit__(self, owner, str name, judge):
        self.namespace = <dict>(<PyTypeObject*>owner).tp_dict if isinstance(owner, type) else vars(owner)
        self.name, self.name_hash, self.judge = name, hash(name), judge

    cdef inline bint is_patched(self) except -1:
        cdef PyObject* found = shim.dict_get_by_hash(self.namespace, self.name, self.name_hash)
        if found == NULL:
            return False
        if found != <PyObject*>self.judged:
            value = <object>found
            self.patched, self.judged = call_python(self.judge, (self.name, value)), value
        return self.patched


cdef inline bint any_patched(tuple functions) except -1:
    for function in functions:
        if (<Bypassed>function).is_patched():
            return True
    return False


cdef tuple bypassed_forward, bypassed_backward  # by direction
cdef tuple bypassed_by_full_tensor, bypassed_by_redistributing, bypassed_by_async


cdef int watch_for_patches(dict bypassed, is_patch) except -1:
    global bypassed_forward, bypassed_backward, bypassed_by_full_tensor, bypassed_by_redistributing, bypassed_by_async
    by_replay = {
        replay: tuple([Bypassed(owner, name, is_patch) for owner, name in functions])
        for replay, functions in bypassed.items()
    }
    bypassed_forward = tuple([by_replay[name] for name in DIRECTIONS])
    bypassed_backward = tuple([by_replay[f"{name} backward"] for name in DIRECTIONS])
    bypassed_by_full_tensor = by_replay["full_tensor"]
    bypassed_by_redistributing = by_replay["an op that redistributes"]
    bypassed_by_async = by_replay["AsyncCollectiveTensor"]
    return 0
