from .._runtime.limiter cimport Limiter


cdef class Executor:
    cdef object __weakref__
    cdef public Limiter admission
    cdef public object plan, program, policy, target_name, meter, trace, pack, pace, twins, spread, spreads
    cdef public object scopes, propagation, observers, latest, stalls, _deployments
    cdef public list pool_targets
    cdef public dict working_positions, _current
    cdef public Py_ssize_t output_count
    cdef public bint caches_outputs, one_result
