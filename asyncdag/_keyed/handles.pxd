cdef class KeyHandle:
    cdef public object _directory, _form, _key


cdef class KeyedMethod:
    cdef public KeyHandle _handle
    cdef public object _spec, _after
