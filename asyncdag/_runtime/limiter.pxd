cdef class Limiter:
    cdef public object free, _waiters, _lock  # `free` is the user's number, of any size.

    cpdef bint try_acquire(self) except -1
    cpdef release(self)
    cpdef grant(self)


cdef class _Waiter:
    cdef public object _loop, future
    cdef public bint gone
