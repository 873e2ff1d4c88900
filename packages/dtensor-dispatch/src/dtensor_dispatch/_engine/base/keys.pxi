# Writing keys. A key is a list of machine words, and its first word says which kind of plan it finds:
# an op's serial, which is positive, or one of the negative numbers below.

cdef enum:
    NO_CAST = -1
    # The first word of a key.
    FROM_LOCAL_KEY = -1
    TO_LOCAL_KEY = -2
    REDISTRIBUTE_KEY = -3
    BACKWARD_KEY = -4
    COMPOSITE_KEY = -5
    COMPOSITE_BACKWARD_KEY = -6
    HEARD_KEY = -7
    EVEN_CUT_KEY = -8


cdef enum Tag:  # every value in a key starts with one, so no two calls can spell the same key
    NONE, BOOL, INT, DOUBLE, COMPLEX, STRING, DEVICE, LIST, WRAPPED, PLAIN, DTENSOR, SHARD, STRIDED, REPLICATE, PARTIAL


cdef inline int64_t bits_of(double number) noexcept:
    cdef int64_t bits
    memcpy(&bits, &number, sizeof(bits))
    return bits


cdef inline void write_pair(Key& key, int64_t first, int64_t second) noexcept:
    key.push_back(first)
    key.push_back(second)


cdef inline void write_ints(Key& key, Ints numbers) noexcept:
    cdef size_t i
    key.push_back(numbers.size())
    for i in range(numbers.size()):
        key.push_back(numbers[i])


cdef inline int write_plain(Key& key, const Tensor* tensor) except -1:
    write_pair(key, PLAIN, <int64_t>tensor.scalar_type())
    write_ints(key, tensor.sizes())
    write_ints(key, tensor.strides())
    return 0


cdef void write_bytes(Key& key, const char* data, size_t size) noexcept:
    key.push_back(size)
    cdef size_t start = key.size()
    key.resize(start + (size + 7) // 8)
    memcpy(key.data() + start, data, size)


cdef int64_t last_serial = 0


cdef inline int64_t next_serial() noexcept:
    """A number for keys that, unlike an address, is never used twice."""
    global last_serial
    last_serial += 1
    return last_serial
