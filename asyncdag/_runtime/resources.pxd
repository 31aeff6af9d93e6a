from .limiter cimport Limiter


cdef class LoopResources:
    cdef public object hub, loop, pid, thread, actor, group, address, limit, context, idle
    cdef public Limiter limiter
    cdef public dict persisted
    cdef public Py_ssize_t active
    cdef public bint stopping, leaving
    cdef public set tasks
