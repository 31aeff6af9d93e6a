cimport cython

from .deployments.attempt cimport Attempt
from .executor cimport Executor


cdef class ReplicaChoice:
    cdef public Executor _executor
    cdef public object members, given, keys, watcher, _pins, _avoided, _used, _leaving
    cdef public double _loaded_at

    @cython.locals(began=double)
    cpdef remove_from_load(self, Attempt attempt)

    cpdef release(self, Attempt attempt)
