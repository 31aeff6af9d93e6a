cimport cython

from ..execution cimport Execution
from .scheduler cimport Scheduler
from .step cimport Step
from .bind_buffer cimport BindBuffer


cdef class Binder:
    cdef public Scheduler scheduler
    cdef public BindBuffer bind_buffer
    cdef public object scope, _adopted, _count, _enclosing, _last_scope, _parent, _propagated, _bind_context, _work
    cdef public bint _may_run_again

    @cython.locals(scheduler=Scheduler, execution=Execution, step=Step, inputs=list, constants=list)
    cpdef bind(self, use, args, kwargs, after)
