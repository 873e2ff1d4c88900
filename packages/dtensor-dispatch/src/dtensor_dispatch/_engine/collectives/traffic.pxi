# The collectives that were made, for the report, and how many of them `merge_collectives` would have saved.

cdef enum:
    FRAMES_TO_OPTIMIZER = 12

cdef dict traffic = {}  # by kind, the call's name, the user's line, and whether it was in a backward
cdef int64_t mergeable = 0
cdef unordered_set[int64_t] reduced_sources  # hashes of those whose gradient `reducing_backward` has reduced
cdef int reducing_backward = -1
cdef uint64_t nodes_at_last_step = -1


@cython.final
cdef class Sent:
    cdef readonly int64_t count, bytes
    cdef object kind
    cdef PyObject* counters  # of the call, or null
    cdef bint is_backward


cdef int count_sent(PyObject* kind, int64_t size) except -1:
    cdef shim.CurrentCall* call = shim.current_call()
    cdef PyObject* counters = call.counters if call.depth and call.served != UNCOUNTED else NULL
    cdef Sent sent = sent_from(users_spot(), <object>kind, counters, shim.current_backward() >= 0)
    sent.count += 1
    sent.bytes += size
    return 0


cdef inline Sent sent_from(Spot spot, kind, PyObject* counters, bint is_backward):
    cdef Sent sent
    if spot is not None and spot.sent is not None:
        for sent in spot.sent:
            if sent.kind is kind and sent.counters == counters and sent.is_backward == is_backward:
                return sent
    name, line = (<Counters>counters).name if counters else None, None if spot is None else spot.line
    sent = traffic.setdefault((kind, name, line, is_backward), Sent.__new__(Sent))
    sent.kind, sent.counters, sent.is_backward = kind, counters, is_backward
    if spot is not None and sent not in (spot.sent or ()):
        spot.sent = [*(spot.sent or ()), sent]
    return sent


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
    for spot in filter(None, spots):
        (<Spot>spot).sent = None


cdef int note_reduced_source(int64_t source, int collectives) except -1:
    """Merged, only the first reader of a tensor would have made these."""
    global mergeable, reducing_backward
    if reducing_backward != shim.current_backward():
        reducing_backward = shim.current_backward()
        reduced_sources.clear()
    if not reduced_sources.insert(source).second:
        mergeable += collectives
    return 0


cdef int note_reduced_operand() except -1:
    """Merged, an optimizer and clipping would make one reduction for all, until autograd next records a forward."""
    global mergeable, nodes_at_last_step
    if not grad_mode() and is_called_from(torch_names.GRADIENT_READERS, FRAMES_TO_OPTIMIZER):
        mergeable += nodes_at_last_step == shim.nodes_made()
        nodes_at_last_step = shim.nodes_made()
    return 0
