cimport cython

from .scheduler cimport Scheduler
from .subgraph_builder cimport SubgraphBuilder
from .subgraph cimport Subgraph
from .step cimport Step


cdef class BindBuffer:
    cdef public Scheduler _scheduler
    cdef public object _spare_number
    cdef public list steps, fetches

    cdef Subgraph _new_subgraph(self)

    @cython.locals(step=Step)
    cpdef cut(self)

    cdef SubgraphBuilder _builder_for(self, Step step, bint is_read)

    @cython.locals(builder=SubgraphBuilder, subgraph=Subgraph)
    cdef _build_and_enqueue(self, list builders)
