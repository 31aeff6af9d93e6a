cimport cython

from .._runtime.edges cimport Inlet
from .bound_node cimport BoundNode


cdef class Join:
    cdef public list inputs
    cdef public Py_ssize_t missing
    cdef public object envelope
    cdef public bint skipped


cdef class NodeRunner:
    cdef public BoundNode node
    cdef public dict calls, joins
    cdef public Py_ssize_t arity
    cdef public object _is_held_up, _resources, _timer
    cdef public double _patience, _moved_at, _stalled, _grace

    @cython.locals(inlet=Inlet, join=Join, now=double)
    cpdef join(self, attempt_id, envelope, entry, bint cancelled)
