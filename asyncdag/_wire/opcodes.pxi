# Declarations that plain_writer.pyx and plain_reader.pyx share: pickle's opcodes, and fast look-ups in classes.

from cpython.object cimport PyObject

cdef extern from "Python.h":
    """
    static inline int has_plain_getattr(PyObject *kind) {
        return ((PyTypeObject *)kind)->tp_getattro == PyObject_GenericGetAttr;
    }
    #define lookup_in_class(kind, name) _PyType_Lookup((PyTypeObject *)(kind), name)
    """
    bint has_plain_getattr(object kind)
    PyObject *lookup_in_class(object kind, object name)

cdef enum:  # Pickle's opcodes
    MARK = 0x28
    EMPTY_TUPLE = 0x29
    STOP = 0x2E
    BINBYTES = 0x42
    SHORT_BINBYTES = 0x43
    BINFLOAT = 0x47
    BININT = 0x4A
    BININT1 = 0x4B
    BININT2 = 0x4D
    NONE = 0x4E
    REDUCE = 0x52
    BINUNICODE = 0x58
    EMPTY_LIST = 0x5D
    APPEND = 0x61
    BUILD = 0x62
    APPENDS = 0x65
    BINGET = 0x68
    LONG_BINGET = 0x6A
    SETITEM = 0x73
    TUPLE = 0x74
    SETITEMS = 0x75
    EMPTY_DICT = 0x7D
    PROTO = 0x80
    NEWOBJ = 0x81
    TUPLE1 = 0x85
    TUPLE2 = 0x86
    TUPLE3 = 0x87
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    LONG1 = 0x8A
    SHORT_BINUNICODE = 0x8C
    MEMOIZE = 0x94
    FRAME = 0x95
    BYTEARRAY8 = 0x96
