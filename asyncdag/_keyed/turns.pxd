cdef class Turn:
    cdef public object host, key, form, call, callers, task, children, granted, terms, outcome, ending
    cdef public object reader_waits_for, loans, _handle_of, _id, _starters
    cdef public bint has_run, is_aborted, is_open

    cpdef end(self)
