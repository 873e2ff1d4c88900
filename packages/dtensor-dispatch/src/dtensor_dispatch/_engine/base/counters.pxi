# The counts behind stats(): one Counters for each op and each boundary function.
#
# Each call is counted once: as a fallback if any part fell back, else as a miss if any part missed, else as a hit.

# For the estimate of the time saved.
cdef int64_t list_elements = 0, stand_in_calls = 0


@cython.final
cdef class Cost:
    """Of the fallbacks of one op, for one reason."""
    cdef readonly double seconds
    cdef readonly object line
    cdef bint has_line


@cython.final
cdef class Counters:
    cdef readonly str name
    cdef readonly bint aliases
    cdef readonly int64_t hits, resized, misses
    cdef readonly dict fallbacks  # reason: count
    cdef readonly dict costs  # by reason; never emptied, since a running call may point into one
    cdef readonly dict taken_apart  # reason: count
    cdef readonly dict redistributions, redistributed_bytes, redistribution_lines  # by source and target placements

    cdef void reset(self):
        self.hits = self.resized = self.misses = 0
        self.fallbacks, self.taken_apart, self.redistributions, self.redistributed_bytes = {}, {}, {}, {}
        self.redistribution_lines = {}
        for cost in self.costs.values():
            (<Cost>cost).seconds, (<Cost>cost).has_line = 0, False

    cdef inline int count(self, Served served, str reason=None) except -1:
        cdef shim.CurrentCall* call = shim.current_call()
        if call.served != UNCOUNTED:
            return self.count_again(call, served, reason)
        if call.depth:
            call.served, call.counters, call.reason = served, <PyObject*>self, <PyObject*>reason
        return self.add(served, reason, 1)

    cdef int count_again(self, shim.CurrentCall* call, Served served, str reason) except -1:
        cdef Counters first = <Counters>call.counters
        if call.served == WITH_MODE:
            if first is not self:  # the mode's own work, rather than the call coming back
                return 0
        elif served == WITH_MODE or served <= call.served:  # a replay shows a mode the ops that stock would
            return 0
        call.spent = NULL
        first.add(call.served, <str>call.reason if call.served == WITH_MODE else None, -1)
        call.reason = <PyObject*>reason
        # A fallback is listed under the part that caused it.
        call.served, call.counters = served, <PyObject*>self if served >= FALLBACK else call.counters
        return (<Counters>call.counters).add(served, reason, 1)

    cdef inline int add(self, Served served, str reason, int change) except -1:
        # A count that is taken back may have been reset meanwhile, so none goes below zero.
        if served == MISS:
            self.misses = max(self.misses + change, 0)
        elif served < MISS:
            self.hits = max(self.hits + change, 0)
            if served == RESIZED:
                self.resized = max(self.resized + change, 0)
        elif self.fallbacks.get(reason, 0) + change > 0:
            if change > 0:
                self.begin_fallback(reason)
            self.fallbacks[reason] = self.fallbacks.get(reason, 0) + change
        else:
            self.fallbacks.pop(reason, None)
        return 0

    cdef int begin_fallback(self, str reason) except -1:
        cdef Cost cost = self.costs.get(reason)
        if cost is None:
            cost = self.costs.setdefault(reason, Cost.__new__(Cost))
        if not cost.has_line:
            cost.has_line, cost.line = True, users_line()
        if shim.current_call().depth:
            shim.current_call().start_clock(&cost.seconds)
        return 0

    cdef int fall_back(self, str reason) except -1:
        return self.count(FALLBACK, reason)

    cdef int take_apart(self, str reason) except -1:
        """A composite op or a layer did not run as one plan. That is no fallback: its parts count for themselves."""
        self.taken_apart[reason] = self.taken_apart.get(reason, 0) + 1
        return 0

    cdef int count_redistribution(self, tuple label, int64_t size) except -1:
        if label not in self.redistribution_lines:
            self.redistribution_lines[label] = users_line()
        self.redistributions[label] = self.redistributions.get(label, 0) + 1
        self.redistributed_bytes[label] = self.redistributed_bytes.get(label, 0) + size
        return 0


cdef dict counters_by_name = {}


cdef Counters counters_for(str name):
    cdef Counters counters = Counters.__new__(Counters)
    counters.name, counters.costs = name, {}
    counters.reset()
    return counters_by_name.setdefault(name, counters)


def all_counters():
    return list(counters_by_name.values())


def uncounted_work():
    return list_elements, stand_in_calls


def reset_counters():
    global list_elements, stand_in_calls
    plans.evictions = list_elements = stand_in_calls = 0
    for counters in all_counters():
        (<Counters>counters).reset()


cdef object count_fallback(Counters counters, str reason):
    """For the boundary, which is also called while we are off. Returns None, its word for a fallback."""
    if shim.switched_on:
        counters.fall_back(reason)
    return None


def counted_as_fallback(str name, str reason, function, bint is_backward):
    """`function`, a method of one of torch's own autograd nodes, counted under `name`."""
    counters = counters_for(name)

    def counted(node, *arguments):
        cdef shim.OneCall one_call
        one_call.enter()
        if shim.current_call().depth == 1:  # inside a call of ours, that call says what became of it
            count_fallback(counters, reason)
        if is_backward:
            return call_from(getattr(node, "users_spot", None), function, (node, *arguments))
        node.users_spot = users_spot()
        return function(node, *arguments)

    return counted
