cimport cython

from .replica_choice cimport ReplicaChoice


cdef class Rebalancer:
    cdef public object _deployment, _offers
    cdef public dict _watched, _started, _overtook, _asked_at, _up_since
    cdef public Py_ssize_t _pending_offers
    cdef public double _pause, _resume_at, _guess_at
    cdef public bint _is_active

    cpdef watch(self, ReplicaChoice choice, runner, source)
    cpdef forget(self, ReplicaChoice choice, bint succeeded)
