cimport cython

from .._runtime.context cimport Activity
from .._runtime.edges cimport Inlet, Outlet
from .backlog cimport Backlog
from .result_cache cimport CacheEntry
from .bound_node cimport BoundNode


cdef class CallBase(Activity):
    cdef public BoundNode node
    cdef public Backlog backlog
    cdef public CacheEntry _entry
    cdef public tuple envelope, _inboxes
    cdef public list outlets
    cdef public dict _calls
    cdef public object attempt_id, packed_context, variables, producer, _parent, _inputs
    cdef public double _began, _queued
    cdef public bint started

    @cython.locals(outlet=Outlet)
    cpdef bint try_to_take_slot(self) except -1

    cpdef bint try_to_leave_backlog(self) except -1

    @cython.locals(now=double)
    cdef _begin(self, persisted)

    @cython.locals(inlet=Inlet)
    cpdef invoke(self)

    cdef bint _has_whole_outputs(self) except -1

    @cython.locals(inlet=Inlet, ended=double)
    cpdef finish(self, outputs, error)

    @cython.locals(outlet=Outlet, outlets=list, sent=Py_ssize_t)
    cdef _send(self, outputs, error)

    @cython.locals(began=double, running=double)
    cdef _record(self, double ended, outputs)
