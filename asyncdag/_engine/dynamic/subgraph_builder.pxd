cimport cython

from .subgraph cimport Subgraph
from .step cimport Step


cdef class SubgraphBuilder:
    cdef public Subgraph subgraph
    cdef public list steps
    cdef public object wanted, bound
    cdef public Py_ssize_t _run_breaks

    cpdef bint can_add(self, Step step, bint retries) except -1

    @cython.locals(step=Step)
    cpdef note_reads(self, refs, bint apart)

    @cython.locals(step=Step, call=Step)
    cpdef build(self)

    cdef _recall(self, Step step, path, cell, reader)
