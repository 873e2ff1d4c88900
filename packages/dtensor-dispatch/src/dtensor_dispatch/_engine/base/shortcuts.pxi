# A read is a question about a placement or a mesh: a method with at most one argument. A shortcut answers it in
# place of torch's function.

cdef extern from "shim/shortcuts.h" namespace "shim":
    void set_python_error()

    cdef cppclass ReadCall:
        PyObject* function
        PyObject** arguments
        size_t flagged_count
        PyObject* keywords
        bint went_to_stock
        object on_stock()

    object (*read_server "shim::serve_read")(object, ReadCall&)
    size_t add_shortcut(object, object) except +set_python_error
    void switch_shortcut(size_t, bint)
    bint has_all_its_data(const Tensor&) except +set_python_error
    bint is_constructed(object)
    bint hides_method(object, str) except +set_python_error


cdef extern from "Python.h":
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyObject_Vectorcall(PyObject*, PyObject**, size_t, PyObject*)


# The argument is None if there was none. Whatever an answer is not sure of, it leaves to `call.on_stock()`.
ctypedef object (*Answer)(Shortcut shortcut, object subject, object argument, ReadCall& call)


@cython.final
cdef class Shortcut:
    cdef Answer answer
    cdef size_t index
    cdef object owner  # the class whose instances the function takes, or None if the answer reads the call itself
    cdef tuple parameters  # in that case, the names of those that come before `*args`
    cdef str parameter  # None if the function has none but `self`, and empty if it cannot be passed by name
    cdef Watch watch
    cdef tuple mirrored_methods  # the names of those that an instance could hide
    cdef readonly int64_t answered

    def switch(self, bint on):
        switch_shortcut(self.index, on)


cdef Shortcut new_shortcut(Answer answer, function, Watch watch):
    """It starts off."""
    global read_server
    cdef Shortcut shortcut = Shortcut.__new__(Shortcut)
    read_server = serve_read
    shortcut.answer, shortcut.watch, shortcut.index = answer, watch, add_shortcut(function, shortcut)
    return shortcut


cdef object serve_read(served_by, ReadCall& call):
    cdef Shortcut shortcut = <Shortcut>served_by
    if shortcut.owner is None:
        return shortcut.answer(shortcut, None, None, call)
    cdef Py_ssize_t positional = PyVectorcall_NARGS(call.flagged_count)
    cdef Py_ssize_t count = positional + (len(<tuple>call.keywords) if call.keywords else 0)
    if positional == 0 or count > (1 if shortcut.parameter is None else 2):
        return call.on_stock()
    if count > positional and (not shortcut.parameter or (<tuple>call.keywords)[0] is not shortcut.parameter):
        return call.on_stock()
    subject = <object>call.arguments[0]
    if not PyObject_TypeCheck(subject, <PyTypeObject*>shortcut.owner):
        return call.on_stock()
    result = shortcut.answer(shortcut, subject, <object>call.arguments[1] if count == 2 else None, call)
    shortcut.answered += not call.went_to_stock
    return result
