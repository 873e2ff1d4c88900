# The collectives that were made, for the report, and how many of them `merge_collectives` would have saved.

cdef enum:
    FRAMES_TO_OPTIMIZER = 12

cdef dict traffic = {}  # by kind, the call's name, the user's place, and whether it was in a backward
cdef int64_t mergeable = 0
cdef set reduced_sources = set()  # whose gradient the boundary has reduced in the backward `reducing_backward`
cdef int reducing_backward = -1
cdef uint64_t nodes_at_last_step = -1


@cython.final
cdef class Sent:
    cdef readonly int64_t count, bytes


cdef int count_sent(PyObject* kind, int64_t size) except -1:
    cdef shim.CurrentCall* call = shim.current_call()
    name = (<Counters>call.counters).name if call.depth and call.served != UNCOUNTED else None
    key = <object>kind, name, users_place(), shim.current_backward() >= 0
    cdef Sent sent = traffic.get(key)
    if sent is None:
        sent = traffic[key] = Sent.__new__(Sent)
    sent.count += 1
    sent.bytes += size
    return 0


def count_collective(str kind, int64_t size):
    """For those that are no functional collective."""
    if shim.switched_on:
        count_sent(<PyObject*>kind, size)


def all_traffic():
    return traffic.copy(), mergeable


def reset_traffic():
    global mergeable
    mergeable = 0
    traffic.clear()


cdef int note_reduced_source(tuple source, int collectives) except -1:
    """Merged, only the first reader of a tensor would have made these."""
    global mergeable, reducing_backward
    if reducing_backward != shim.current_backward():
        reducing_backward = shim.current_backward()
        reduced_sources.clear()
    if source in reduced_sources:
        mergeable += collectives
    reduced_sources.add(source)
    return 0


cdef int note_reduced_operand() except -1:
    """Merged, an optimizer and clipping would make one reduction for all, until autograd next records a forward."""
    global mergeable, nodes_at_last_step
    if not grad_mode() and is_called_from(torch_names.GRADIENT_READERS, FRAMES_TO_OPTIMIZER):
        mergeable += nodes_at_last_step == shim.nodes_made()
        nodes_at_last_step = shim.nodes_made()
    return 0
