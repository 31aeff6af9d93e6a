cimport cython

from .write_scheduler cimport WriteScheduler


cdef class Poller:
    cdef public WriteScheduler writer
    cdef public double read_at, _seconds, _noticed_at, _poll_until, _crowded_until, _paused_until, _loss, _pause
    cdef public bint _polling
    cdef public object _loop, _context, _next, _after_idle_iterations

    cpdef note_traffic(self)

    @cython.locals(now=double, away=double)
    cpdef _poll(self)
