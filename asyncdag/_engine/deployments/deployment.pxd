cimport cython

from ..._runtime.edges cimport Edges, Inlet, Outlet
from ..._transport.link cimport Link, Receiver
from ..._transport.sockets.write_scheduler cimport WriteScheduler
from .attempt cimport Attempt, AttemptTable


cdef class Deployment(Receiver):
    cdef object __weakref__
    cdef public object port, hub, loop, caller, installer, ended, _program, _losses, rebalancer
    cdef public long long _next_ordered_id
    cdef public WriteScheduler _writer
    cdef public AttemptTable attempts
    cdef public Edges _edges
    cdef public dict routes
    cdef public bint retired, closed, damaged, _ordered, _can_move

    @cython.locals(outlet=Outlet, alone=bint, sent=Py_ssize_t)
    cpdef send(self, Attempt attempt, source)

    @cython.locals(inlet=Inlet, attempt=Attempt)
    cpdef _on_put(self, Link link, put)
