cimport cython


cdef class Pace:
    cdef public double mean
    cdef public long long samples

    cpdef add(self, double sample, double share)

    @cython.locals(sample=double)
    cpdef double compare(self, double seconds) except? -1
