cdef class CacheEntry:
    cdef public object attempt, running, _generation, _inputs
    cdef public list _outputs

    cpdef list reuse_or_reserve(self, call, generation, inputs=*)
    cpdef keep(self, outputs)
    cpdef release(self, call)


cdef class ResultCache:
    cdef public dict _callers

    cpdef CacheEntry entry(self, caller, execution, node, attempt)
