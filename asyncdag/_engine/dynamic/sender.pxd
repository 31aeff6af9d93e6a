cimport cython

from ..deployments.attempt cimport Attempt
from ..executor cimport Executor
from ..runner cimport Runner
from .scheduler cimport Scheduler
from .held_value cimport Recall


cdef class Sender:
    cdef public Scheduler _scheduler
    cdef public Runner runner
    cdef public object number, spec, for_later, keys, raised, _held, _listener, _cached_plan, _waiter
    cdef public bint sent_once

    @cython.locals(executor=Executor, runner=Runner)
    cpdef send(self, listener, held)

    @cython.locals(recall=Recall)
    cdef tuple _recall_shapes(self, recalls)

    cpdef inputs(self, Attempt attempt)

    @cython.locals(recall=Recall)
    cdef list _recall_args(self, recalls)

    cdef _note_holder(self, held, Attempt attempt, cached, Runner runner)
    cpdef stop_listening(self)
    cpdef close(self)
    cpdef finish(self, bint may_run_again)
