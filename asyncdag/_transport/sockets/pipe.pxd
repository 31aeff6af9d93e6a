from ..._wire.frames cimport FrameParser


cdef class Pipe:
    cdef public object socket, descriptor, lock, _on_clog, _buffer, _receive_into, _reads, _writes
    cdef public list outbox, backlog
    cdef public bint secure, ended, clogged, _writing

    cpdef flush(self)
    cpdef bint read(self, FrameParser parser) except -1
