cimport cython

from .turns cimport Turn


cdef class Resident:
    cdef public Turn holder
    cdef public object form, waiters, object
    cdef public bint is_stale
    cdef public Py_ssize_t size
    cdef public double used


cdef class Residents:
    cdef public dict by_form
    cdef public object _unheld, _freed
    cdef public Py_ssize_t _leaving, _bytes
    cdef public double _idle

    @cython.locals(resident=Resident)
    cpdef join(self, Turn turn)

    cpdef leave(self, Resident resident, Turn turn)
    cdef _pass_on(self, Resident resident)
