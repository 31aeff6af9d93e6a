cdef class KeyedCallBase:
    cdef public object _directory, _method, _key, _form, _args, _kwargs, _request, _variables
    cdef public object _ancestry, _number, _place, _terms, _callers, _turn, _suspicion
    cdef public Py_ssize_t _attempt, _lost_leases, _resends
    cdef public bint _is_node, _is_step

    cdef _capture(self)
    cpdef _send_to(self, number, endpoint)
