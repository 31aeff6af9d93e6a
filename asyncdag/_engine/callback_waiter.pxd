cdef class CallbackWaiter:
    cdef public object callback
