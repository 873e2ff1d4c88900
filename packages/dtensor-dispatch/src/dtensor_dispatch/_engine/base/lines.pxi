# The line of the user's code that led to a call, as _lines.py finds it, but without running any Python.

cdef extern from "Python.h":
    PyObject* current_frame "(PyObject*)PyEval_GetFrame"()


cdef enum:
    KNOWN_SPOTS = 1024


@cython.final
cdef class Spot:
    """An instruction in some code. Every recorded call and every collective asks for one, so they are kept."""
    cdef object code  # weak
    cdef int offset
    cdef tuple line  # a file's name and a number, or None if the code is not the user's
    cdef object caller  # see `call_from`
    cdef list sent  # see collectives/traffic.pxi


cdef tuple not_the_users = ()
cdef list spots = [None] * KNOWN_SPOTS


cdef inline Spot spot_in(frame):
    code = shim.code_in(frame)
    cdef int offset = shim.offset_in(frame)
    cdef Py_ssize_t slot_number = ((<size_t><PyObject*>code >> 4) * 31 + offset) % KNOWN_SPOTS
    cdef Spot spot = <Spot>spots[slot_number]
    if spot is None or spot.offset != offset or shim.referent(spot.code) != <PyObject*>code:
        spot = spots[slot_number] = Spot.__new__(Spot)
        spot.code, spot.offset = PyWeakref_NewRef(code, None), offset
        spot.line = None if code.co_filename.startswith(not_the_users) else (code.co_filename, frame.f_lineno)
    return spot


cdef Spot users_spot():
    cdef PyObject* innermost = current_frame()
    cdef Spot spot
    frame = None if innermost == NULL else <object>innermost
    while frame is not None:
        spot = spot_in(frame)
        if spot.line is not None:
            return spot
        frame = shim.frame_before(frame)
    return None


cdef object users_line():
    cdef Spot spot = users_spot()
    return None if spot is None else f"{spot.line[0]}:{spot.line[1]}"


cdef bint is_called_from(tuple filenames, int most_frames) except -1:
    cdef PyObject* innermost = current_frame()
    frame = None if innermost == NULL else <object>innermost
    while frame is not None and most_frames > 0 and shim.code_in(frame).co_filename not in filenames:
        frame, most_frames = shim.frame_before(frame), most_frames - 1
    return frame is not None and most_frames > 0


cdef object call_from(Spot spot, function, tuple arguments):
    """Under a Python frame at that line of the forward, so that a stack taken during a backward leads there."""
    if spot is None:
        return function(*arguments)
    if spot.caller is None:
        spot.caller = call_python(planner.frame_at, spot.line)
    return spot.caller(function, arguments)
