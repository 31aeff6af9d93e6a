cdef class Turn:
    cdef public object home, key, form, call, callers, task, commit, granted, terms, outcome, ending
    cdef public object reader_waits_for, loans, _id, _starters
    cdef public bint has_run, is_aborted, is_answered, is_open

    cpdef end(self)
