cdef class BucketFinder:
    cdef object _bounds
    cdef Py_ssize_t _index
    cdef double _low, _high

    cpdef Py_ssize_t find(self, double seconds) except -1


cdef class NodeCounters:
    cdef public long long calls, errors
    cdef public double queued, running
    cdef public object buckets
    cdef BucketFinder _finder

    cpdef count(self, double queued, double running)
