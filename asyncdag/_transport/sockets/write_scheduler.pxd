cdef class WriteScheduler:
    cdef public dict dirty, clogged
    cdef public bint awake, _watched, _gathering
    cdef public double flushed_at, batch_seconds, _seen_at
    cdef public object _call_soon, _stay_awake, _call_elsewhere, _clock

    cpdef settle(self, bint alone=*)
    cpdef flush(self)
    cpdef watch(self)
