# The counts behind stats(), one tally for each op and each boundary function.
#
# A call counts once, as the dearest thing that happened during it: a composite op with a part that
# falls back is one fallback, and a redistribution whose steps torch had to plan is one miss.

cdef str OBSERVED = "a dispatch mode, tracer or torch.func transform is active"
cdef str SUBCLASS = "an argument is another tensor subclass"
cdef str ODD_LOCAL = "a local tensor is a subclass, fake, or not dense"
cdef str UNKEYABLE = "an argument is symbolic, or of a type that plans cannot be keyed on"
cdef str POLICED = "an ExplicitRedistributionContext is active"


@cython.final
cdef class Tally:
    cdef readonly str name
    cdef readonly int64_t hits, resized, misses
    cdef readonly dict fallbacks  # reason: count
    cdef readonly dict moves, moved_bytes  # by source and target placements

    cdef void reset(self):
        self.hits = self.resized = self.misses = 0
        self.fallbacks, self.moves, self.moved_bytes = {}, {}, {}

    cdef inline int count(self, Served served, str reason=None) except -1:
        cdef shim.CurrentCall* call = shim.current_call()
        if call.served != UNCOUNTED:
            return self.count_again(call, served, reason)
        if call.depth:
            call.served, call.tally = served, <PyObject*>self
        return self.add(served, reason, 1)

    cdef int count_again(self, shim.CurrentCall* call, Served served, str reason) except -1:
        cdef Tally first = <Tally>call.tally
        if call.served == WITH_MODE:
            if first is not self:  # the mode's own work, rather than the call coming back
                return 0
        elif min(served, DECLINED) <= call.served:
            return 0
        first.add(call.served, OBSERVED, -1)
        # A fallback is listed under the part that caused it.
        call.served, call.tally = served, <PyObject*>self if served >= DECLINED else call.tally
        return (<Tally>call.tally).add(served, reason, 1)

    cdef inline int add(self, Served served, str reason, int change) except -1:
        # A count that is taken back may have been reset meanwhile, so none goes below zero.
        if served == ASKED:
            self.misses = max(self.misses + change, 0)
        elif served < ASKED:
            self.hits = max(self.hits + change, 0)
            if served == RESIZED:
                self.resized = max(self.resized + change, 0)
        elif self.fallbacks.get(reason, 0) + change > 0:
            self.fallbacks[reason] = self.fallbacks.get(reason, 0) + change
        else:
            self.fallbacks.pop(reason, None)
        return 0

    cdef int decline(self, str reason) except -1:
        return self.count(DECLINED, reason)

    cdef int count_move(self, tuple label, int64_t size) except -1:
        self.moves[label] = self.moves.get(label, 0) + 1
        self.moved_bytes[label] = self.moved_bytes.get(label, 0) + size
        return 0


cdef dict tally_by_name = {}


cdef Tally tally_for(str name):
    cdef Tally tally = Tally.__new__(Tally)
    tally.name = name
    tally.reset()
    return tally_by_name.setdefault(name, tally)
