cimport cython

from .deployments.attempt cimport Attempt
from .deployments.deployment cimport Deployment
from .executor cimport Executor


cdef class History:
    cdef public object sent, resends, generation, round, sent_at
    cdef public tuple cached_on


cdef class Runner:
    cdef public Executor executor
    cdef public Attempt attempt
    cdef public Deployment deployment
    cdef public History history
    cdef public object plan, targets, number, pins, choice, stalled_by

    @cython.locals(deployment=Deployment)
    cpdef Attempt start(self, source, execution, waiter, loop)

    cpdef Attempt make_attempt(self, Deployment deployment, route, execution, waiter)
    cpdef History note_sent(self, Attempt attempt, budget)
    cpdef result(self, Attempt attempt)
    cpdef close(self)
