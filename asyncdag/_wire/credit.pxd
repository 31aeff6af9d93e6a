cdef class SendWindow:
    cdef public long long limit, credit
    cdef public bint full

    cpdef charge(self, long long cost)
    cpdef bint ack(self, long long cost) except -1


cdef class ReceiveWindow:
    cdef public long long _due_in, _instalment
    cdef public object _send_ack

    cpdef take(self, long long cost)
