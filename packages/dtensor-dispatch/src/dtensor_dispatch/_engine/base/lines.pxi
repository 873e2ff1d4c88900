# The line of the user's code that led to a call, as _lines.py finds it, but without running any Python.

cdef extern from "Python.h":
    PyObject* current_frame "(PyObject*)PyEval_GetFrame"()


cdef tuple not_the_users = ()


cdef object users_line():
    cdef PyObject* innermost = current_frame()
    frame = None if innermost == NULL else <object>innermost
    while frame is not None and frame.f_code.co_filename.startswith(not_the_users):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
