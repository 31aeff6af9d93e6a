from .limiter cimport Limiter
from .resources cimport LoopResources


cdef class Activity:
    cdef public LoopResources resources
    cdef public Limiter limiter
    cdef public object task, propagated, waiting
    cdef public bint cancelled, entitled, holds_slot
    cdef public Py_ssize_t waits

    cpdef give_up_slot(self)
