cdef class Attempt:
    cdef public object id, execution, route, waiter, failure, blamed, returned, inbox, dequeued, late_listener, sent
    cdef public Py_ssize_t missing
    cdef public list values
    cdef public tuple _on_drained
    cdef public bint may_have_run, in_flight, concluded, cancelled, skipped

    cpdef conclude(self, failure=*)


cdef class AttemptTable:
    cdef public dict by_id
    cdef public object _events
    cdef public bint _cancels

    cpdef add(self, Attempt attempt)
    cpdef record(self, Attempt attempt, Py_ssize_t position, payload)
    cdef _drain(self, Attempt attempt)
