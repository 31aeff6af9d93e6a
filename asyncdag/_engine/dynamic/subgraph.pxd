cimport cython

from ..deployments.attempt cimport Attempt
from .scheduler cimport Scheduler
from .delivery cimport Delivery
from .held_value cimport Recall
from .sender cimport Sender


cdef class Subgraph:
    cdef public Scheduler scheduler
    cdef public Sender sender
    cdef public Delivery delivery
    cdef public object held, keys, state, blocker, error, builder, _retry_handler
    cdef public dict sources
    cdef public list watchers
    cdef public Py_ssize_t size
    cdef public bint settled, cancelled, handled, reader_cancelled, has_calls

    @cython.locals(source=Subgraph, recall=Recall)
    cdef bint _can_be_sent(self) except -1

    @cython.locals(attempt=Attempt)
    cpdef on_attempt_update(self, error)

    @cython.locals(source=Subgraph, recall=Recall)
    cdef _settle(self)

    cdef _clean_up_if_unused(self)
    cdef _retire(self)
