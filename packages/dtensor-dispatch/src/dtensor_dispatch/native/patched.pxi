# Noticing that someone has replaced a function of torch's that a replay would go past. _bypassed.py
# lists them.

cdef str PATCHED = "a function that torch would call has been patched"


@cython.final
cdef class Bypassed:
    cdef dict namespace
    cdef str name
    cdef Py_hash_t name_hash
    cdef object judged  # the value that `patched` is about; None if the namespace had none
    cdef bint patched

    def __cinit__(self, owner, str name):
        self.namespace = <dict>(<PyTypeObject*>owner).tp_dict if isinstance(owner, type) else vars(owner)
        self.name, self.name_hash = name, hash(name)

    cdef inline bint is_patched(self) except -1:
        cdef PyObject* found = shim.dict_get_by_hash(self.namespace, self.name, self.name_hash)
        if found == NULL:
            return False
        if found != <PyObject*>self.judged:
            value = <object>found
            self.patched, self.judged = ask("is_patch", (self.name, value)), value
        return self.patched


cdef tuple bypassed_by(str replay):
    return tuple([Bypassed(owner, name) for owner, name in planner.BYPASSED[replay]])


cdef inline bint any_patched(tuple functions) except -1:
    for function in functions:
        if (<Bypassed>function).is_patched():
            return True
    return False


cdef tuple bypassed_forward, bypassed_backward  # by direction
cdef tuple bypassed_by_full_tensor, bypassed_by_moves, bypassed_by_pending


cdef int watch_for_patches() except -1:
    global bypassed_forward, bypassed_backward, bypassed_by_full_tensor, bypassed_by_moves, bypassed_by_pending
    bypassed_forward = tuple([bypassed_by(name) for name in DIRECTIONS])
    bypassed_backward = tuple([bypassed_by(f"{name} backward") for name in DIRECTIONS])
    bypassed_by_full_tensor = bypassed_by("full_tensor")
    bypassed_by_moves = bypassed_by("an op that redistributes")
    bypassed_by_pending = bypassed_by("AsyncCollectiveTensor")
    return 0
