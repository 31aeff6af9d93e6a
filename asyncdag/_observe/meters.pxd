from .._runtime.histograms cimport BucketFinder


cdef class GraphMeter:
    cdef public long long started, succeeded, retries, refused
    cdef public double seconds
    cdef public list buckets
    cdef public dict failures
    cdef BucketFinder _finder

    cpdef end(self, double seconds, error, bint admitted)
