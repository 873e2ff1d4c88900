# A bounded cache, keyed on lists of machine words.
#
# Entries live in two generations. When the young one is full the old one is dropped, and using an
# old entry makes it young again, so a hit on a young entry writes nothing.

cdef class CacheEntry:
    cdef shim.StoredKey key


cdef struct Place:
    PyObject* entry  # saves a hit the way through the list that owns it
    Py_ssize_t index


cdef inline Digest digest_of(Key& key) noexcept:
    cdef Digest digest = key.size()
    cdef size_t i
    for i in range(key.size()):
        digest = ((digest << 23 | digest >> 41) ^ <Digest>key.data()[i]) * 0x9E3779B97F4A7C15ULL
    return digest


@cython.final
cdef class Generation:
    cdef HashMap[Digest, Place] positions
    cdef list entries

    def __cinit__(self):
        self.entries = []

    cdef inline CacheEntry get(self, Key& key, Digest digest):
        found = self.positions.find(digest)
        if found == self.positions.end():
            return None
        cdef CacheEntry entry = <CacheEntry>dereference(found).second.entry
        if entry.key.size() != key.size() or memcmp(entry.key.data(), key.data(), key.size() * sizeof(int64_t)):
            return None
        return entry

    cdef int put(self, Digest digest, CacheEntry entry) except -1:
        found = self.positions.find(digest)
        if found == self.positions.end():
            self.entries.append(entry)
            self.positions[digest] = Place(<PyObject*>entry, len(self.entries) - 1)
        else:
            index = dereference(found).second.index
            self.positions[digest] = Place(<PyObject*>entry, index)
            self.entries[index] = entry
        return 0


@cython.final
cdef class Table:
    cdef Generation young, old
    cdef Py_ssize_t limit, promoted, evictions
    cdef uint64_t changes  # while this stands still, each young entry stays alive and young

    def __cinit__(self):
        self.clear()

    cdef inline CacheEntry get(self, Key& key):
        cdef Digest digest = digest_of(key)
        cdef CacheEntry entry = self.young.get(key, digest)
        if entry is None:
            entry = self.old.get(key, digest)
            if entry is not None:
                self.old.positions.erase(digest)
                self.promoted += 1
                self.add(digest, entry)
        return entry

    cdef int put(self, Key& key, CacheEntry entry) except -1:
        entry.key.assign(key.data(), key.data() + key.size())
        return self.add(digest_of(key), entry)

    cdef int add(self, Digest digest, CacheEntry entry) except -1:
        # Freeing an entry can run Python, so `dropped` keeps them until the table is whole again.
        cdef Generation dropped, fresh
        if len(self.young.entries) >= self.limit // 2:
            fresh = Generation()
            dropped = self.old
            self.evictions += len(dropped.entries) - self.promoted
            self.old, self.young, self.promoted = self.young, fresh, 0
        self.changes += 1
        return self.young.put(digest, entry)

    cdef Py_ssize_t size(self) except -1:
        return len(self.young.entries) + len(self.old.entries) - self.promoted

    cdef int clear(self) except -1:
        fresh = Generation(), Generation()
        _dropped = self.young, self.old
        self.young, self.old = fresh
        self.promoted = 0
        self.changes += 1
        return 0

    cdef int set_limit(self, Py_ssize_t limit) except -1:
        self.limit = limit
        if max(len(self.young.entries), len(self.old.entries)) > limit // 2:
            self.evictions += self.size()
            self.clear()
        return 0
