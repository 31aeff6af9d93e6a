cdef class Receiver:
    pass


cdef class Link:
    cdef object __weakref__
    cdef public object peer, address, collapsing, _ports
    cdef public bint open
    cdef public dict on_lost

    cpdef send(self, message)
    cpdef send_fields(self, kind, fields, bint small=*)
    cpdef flush(self)
    cpdef catch_up(self)


cdef class LoopbackLink(Link):
    cpdef send_fields(self, kind, fields, bint small=*)
