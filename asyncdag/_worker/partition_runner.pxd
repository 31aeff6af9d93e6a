cimport cython

from .._runtime.edges cimport Inlet
from .._transport.link cimport Link, Receiver
from .bound_node cimport PartitionContext
from .node_runner cimport NodeRunner


cdef class PartitionRunner(Receiver):
    cdef object __weakref__
    cdef public PartitionContext partition
    cdef public object graph, receipts, _dropped, _sweeps
    cdef public dict runners, _inlets, _sources, _inboxes
    cdef public set _cancelled
    cdef public bint _check_scheduled

    @cython.locals(inlet=Inlet, runner=NodeRunner, cancelled=bint)
    cpdef _on_put(self, Link link, put)
