# The line of the user's code that led to a call, as _lines.py finds it, but without running any Python.

cdef extern from "Python.h":
    PyObject* current_frame "(PyObject*)PyEval_GetFrame"()


cdef enum:
    MOST_PLACES = 4096

cdef tuple not_the_users = ()
cdef dict frames_at = {}


cdef tuple users_place():
    """A file's name and a line's number, or None."""
    cdef PyObject* innermost = current_frame()
    frame = None if innermost == NULL else <object>innermost
    while frame is not None:
        filename = frame.f_code.co_filename
        if not (<str>filename).startswith(not_the_users):
            return filename, frame.f_lineno
        frame = frame.f_back
    return None


cdef object users_line():
    place = users_place()
    return None if place is None else f"{place[0]}:{place[1]}"


cdef bint is_called_from(tuple filenames, int most_frames) except -1:
    cdef PyObject* innermost = current_frame()
    frame = None if innermost == NULL else <object>innermost
    while frame is not None and most_frames > 0 and frame.f_code.co_filename not in filenames:
        frame, most_frames = frame.f_back, most_frames - 1
    return frame is not None and most_frames > 0


cdef object call_from(tuple place, function, tuple arguments):
    """Under a Python frame at that line of the forward, so that a stack taken during a backward leads there."""
    if place is None:
        return function(*arguments)
    caller = frames_at.get(place)
    if caller is None:
        if len(frames_at) >= MOST_PLACES:
            frames_at.clear()
        caller = frames_at[place] = call_python(planner.frame_at, place)
    return caller(function, arguments)
