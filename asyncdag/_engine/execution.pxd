cimport cython

from .._observe.meters cimport GraphMeter
from .executor cimport Executor


cdef class Execution:
    cdef public Executor executor
    cdef public object number, scope, inherited, propagated, budget, observer, _packed
    cdef public GraphMeter meter
    cdef public double began
    cdef public bint admitted, is_plain

    cpdef bint begin(self, targets, bint admit=*) except -1

    @cython.locals(meter=GraphMeter)
    cpdef report(self, error)

    cpdef end(self, error=*)
