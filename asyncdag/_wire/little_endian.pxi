cdef inline void store(char *place, long long number, int size) noexcept:
    cdef int byte
    for byte in range(size):
        place[byte] = <char>(number >> (8 * byte))


cdef inline unsigned long long load(const char *place, Py_ssize_t size) noexcept:
    cdef unsigned long long number = 0
    cdef Py_ssize_t byte
    for byte in range(size):
        number |= <unsigned long long><unsigned char>place[byte] << (8 * byte)
    return number
