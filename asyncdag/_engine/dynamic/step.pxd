from .scheduler cimport Scheduler
from .subgraph cimport Subgraph


cdef class Step:
    cdef public Scheduler scheduler
    cdef public Subgraph subgraph
    cdef public object number, index, use, form, inputs, constants, bind_context, reader, awaited, key
    cdef public bint usable
