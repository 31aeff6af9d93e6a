from ..deployments.attempt cimport Attempt
from ..execution cimport Execution
from ..runner cimport Runner


cdef class FixedDriverBase:
    cdef public Execution execution
    cdef public Runner runner
    cdef public object args, feeds, variables

    cpdef capture(self)
    cpdef inputs(self, Attempt attempt)
    cpdef succeed(self, Attempt attempt)
