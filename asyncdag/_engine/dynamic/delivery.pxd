from ..runner cimport Runner


cdef class Delivery:
    cdef public object cells, whole, fetched, open_key
    cdef public bint exposed, returns

    cpdef fill_cells(self, Runner runner)
