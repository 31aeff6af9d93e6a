cimport cython


cdef class FrameParser:
    cdef public bytes data
    cdef public object partial, _on_frame
    cdef public list counts, messages

    @cython.locals(data=bytes)
    cpdef parse(self)
