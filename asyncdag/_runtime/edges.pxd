from .._transport.link cimport Link
from .._wire.credit cimport ReceiveWindow, SendWindow


cdef class Outlet(SendWindow):
    cdef public object edge, port, _id
    cdef public Link link
    cdef public bint _to_caller
    cdef public long long _newest
    cdef public list _waiting

    cpdef put(self, tuple envelope, payload)
    cpdef bint ack(self, long long cost) except -1


cdef class _OrderOutlet(Outlet):
    cpdef put(self, tuple envelope, payload)


cdef class _HoldOutlet(Outlet):
    cdef public object _hold

    cpdef put(self, tuple envelope, payload)


cdef class Inlet(ReceiveWindow):
    cdef public object edge, port, target
    cdef public Link link
    cdef public Py_ssize_t position
    cdef public bint streams, brings_data


cdef class Edges:
    cdef public object ports, _hold
    cdef public dict links, inlets, outlets, _inputs
