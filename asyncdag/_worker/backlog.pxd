cimport cython


cdef class Backlog:
    cdef public set _edges
    cdef public dict _arrived, _offers, _on_answer
    cdef public Py_ssize_t _arity
    cdef public object _newest, _answered

    @cython.locals(arrived=list)
    cpdef add(self, edge, attempt_id, put)

    @cython.locals(arrived=list)
    cpdef bint try_to_take(self, attempt_id) except -1
