cimport cython

from ..._wire.frames cimport FrameParser
from ..link cimport Link
from .pipe cimport Pipe
from .poller cimport Poller
from .write_scheduler cimport WriteScheduler


cdef class SocketLink(Link):
    cdef public object id, loop, on_close, refs, detacher, _side, _attacher, _release, _reader
    cdef public Pipe pipe
    cdef public Poller _poller
    cdef public WriteScheduler _writer
    cdef public FrameParser _parser
    cdef public dict _dirty
    cdef public list _outbox, _inbox
    cdef public double _caught_up_at
    cdef public bint heard, _reading

    cpdef send_fields(self, kind, fields, bint small=*)
    cpdef flush(self)
    cpdef catch_up(self)

    @cython.locals(taken=Py_ssize_t, arrived=bint)
    cpdef bint _read(self) except -1
