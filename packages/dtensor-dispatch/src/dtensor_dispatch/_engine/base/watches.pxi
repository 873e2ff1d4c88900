# Noticing, on each call, that someone has replaced a function of torch's that a feature mirrors (see _patching/).

@cython.final
cdef class Watch:
    cdef public bint is_off  # the feature is not installed
    cdef list places  # each a namespace and a name
    cdef vector[PyObject*] namespaces  # each once; `places` keeps them alive
    cdef object find_changes
    cdef list judged  # the values that `is_changed` is about
    cdef uint64_t judged_version  # the sum of the namespaces' versions at that time
    cdef bint is_changed

    def __cinit__(self, list attributes, find_changes):
        self.is_off, self.places, self.find_changes = True, [], find_changes
        for owner, name in attributes:
            namespace = <dict>(<PyTypeObject*>owner).tp_dict if isinstance(owner, type) else <dict?>vars(owner)
            self.places.append((namespace, name))
            if find(self.namespaces.begin(), self.namespaces.end(), <PyObject*>namespace) == self.namespaces.end():
                self.namespaces.push_back(<PyObject*>namespace)

    def look_again(self):
        """For a function whose code was swapped, which changes no namespace."""
        self.judged, self.judged_version = None, 0

    def stands_aside(self):
        return self.objects()

    cdef inline bint objects(self) except -1:
        cdef uint64_t version = 0
        cdef size_t i
        for i in range(self.namespaces.size()):
            version += shim.dict_version(self.namespaces[i])
        return self.is_off or (self.is_changed if version == self.judged_version else self.judge(version))

    cdef bint judge(self, uint64_t version) except -1:
        values = [(<dict>namespace).get(name) for namespace, name in self.places]
        if self.judged is None or any([value is not before for value, before in zip(values, self.judged)]):
            self.is_changed, self.judged = bool(call_python(self.find_changes, ())), values
        self.judged_version = version
        return self.is_changed


cdef Watch ops_watch, steps_watch, async_watch, full_tensor_watch, default_device_watch, draws_watch
cdef tuple boundary_watches  # by direction


cdef int bind_watches(features) except -1:
    global ops_watch, steps_watch, async_watch, full_tensor_watch, default_device_watch, draws_watch, boundary_watches
    ops_watch, steps_watch, async_watch = features.OPS.watch, features.STEPS.watch, features.ASYNC_TENSORS.watch
    boundary_watches = features.FROM_LOCAL.watch, features.TO_LOCAL.watch, features.REDISTRIBUTE.watch
    full_tensor_watch = features.FULL_TENSOR.watch
    default_device_watch, draws_watch = features.DEFAULT_DEVICE.watch, features.DRAWS.watch
    return 0
