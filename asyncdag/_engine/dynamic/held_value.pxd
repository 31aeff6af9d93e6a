cdef class Recall:
    cdef public object held, reader, index
    cdef public list paths
    cdef public bint early, last, writes


cdef class Holder:
    cdef public object link, writer, key, endpoint, replica
    cdef public bint is_final, moved


cdef class RetryInfo:
    cdef public object backup, digest, size, depth
    cdef public bint verifying, exposed, mutated, lineage_cut
