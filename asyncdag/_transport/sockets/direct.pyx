# cython: overflowcheck=False
"""The compiled form of `DirectPipe` and `yield_core`, which make their system calls from C. It replaces `direct.py`.

`DirectPipe` marshals a small batch of messages straight into a C buffer and sends it, and unmarshals received batches
straight from its read buffer, with no intermediate Python objects. Every other case falls back to `Pipe`: a large or
incomplete frame, a full socket, or an error. The bytes on the wire are the same either way.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.errno cimport EAGAIN, EINTR, errno
from libc.limits cimport LLONG_MIN
from libc.string cimport memcpy

from ..._wire.frames cimport FrameParser
from .pipe cimport Pipe

from ..._wire import frames

include "../../_wire/little_endian.pxi"

cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object text, Py_ssize_t *size) except NULL
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    bint PyUnicode_IS_ASCII(object text)
    int PyFloat_Pack8(double number, char *place, int little_endian) except -1

cdef extern from "marshal.h":
    object PyMarshal_ReadObjectFromString(const char *data, Py_ssize_t size)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<sys/socket.h>" nogil:
    ssize_t recv(int descriptor, void *buffer, size_t size, int flags)
    ssize_t send(int descriptor, const void *buffer, size_t size, int flags)

cdef enum:
    HEADER = 17  # The size of a frame's header: its kind, its name and its length.
    LENGTH_AT = 9
    LIMIT = 128 * 1024  # The size above which a batch is left to `Pipe`. The GIL is held while a batch is copied.
    SLACK = 32  # Spare bytes after `LIMIT`, enough to write any number without a bounds check.
    MAX_DEPTH = 16

cdef unsigned char BATCH = frames.BATCH
assert frames.HEADER_SIZE == HEADER

# All pipes share this buffer. That is safe because the GIL is held, and no Python code runs, between filling the buffer
# and sending it.
cdef char _frame[LIMIT + SLACK]


def yield_core():
    with nogil:
        sched_yield()


@cython.final
cdef class DirectPipe(Pipe):
    cdef Py_buffer _view
    cdef object _fileno

    def __init__(self, connected, on_clog):
        Pipe.__init__(self, connected, on_clog)
        # Ask for the descriptor each time. `fileno` returns -1 once the socket is closed, whereas a stored number might
        # by then belong to another file.
        self._fileno = connected.fileno
        PyObject_GetBuffer(self._buffer, &self._view, PyBUF_WRITABLE)

    def __dealloc__(self):
        PyBuffer_Release(&self._view)

    cpdef flush(self):
        if self._writing or self.backlog or not self._send_outbox():
            Pipe.flush(self)

    cdef bint _send_outbox(self) except -1:
        """Send the outbox as one frame, if it is small. Return `False` if anything is left for `Pipe.flush`."""
        cdef Py_ssize_t size, sent, count = len(self.outbox)
        if not count:
            return True
        cdef int descriptor = self._fileno()
        cdef char *end = _marshal(self.outbox, _frame + HEADER, 0)
        if end is NULL:
            return False
        size = end - _frame
        _frame[0] = <char>BATCH
        store(_frame + LENGTH_AT, size - HEADER, 8)
        sent = send(descriptor, _frame, size, 0)
        if sent < 0:
            return False
        if sent < size:
            self.backlog.append(_frame[sent:size])
        del self.outbox[:count]
        return sent == size

    cpdef bint read(self, FrameParser parser) except -1:
        if parser.partial is not None or parser.data:
            return Pipe.read(self, parser)
        cdef const char *at = <const char *>self._view.buf
        cdef int descriptor = self._fileno()
        cdef ssize_t left = recv(descriptor, self._view.buf, self._view.len, 0)
        cdef unsigned long long length
        if left <= 0:
            self.ended |= left == 0 or errno not in (EAGAIN, EINTR)
            return False
        try:
            while left >= HEADER and <unsigned char>at[0] == BATCH:
                length = load(at + LENGTH_AT, 8)
                if length > <size_t>(left - HEADER):
                    break
                parser.messages.extend(PyMarshal_ReadObjectFromString(at + HEADER, length))
                at += HEADER + length
                left -= HEADER + length
        finally:  # A signal handler can raise in an audit hook of `marshal`. Keep the unparsed bytes even then.
            if left:
                parser.data = at[:left]
        return True


cdef char *_marshal(value, char *at, int depth) except? NULL:
    """Write a value at `at`, in version 2 of `marshal`'s format, and return the end of what was written.

    Returns NULL if the value is too large, too deeply nested, or of a kind that is not handled here.
    """
    cdef Py_ssize_t index, size
    cdef const char *data
    if at >= _frame + LIMIT:
        return NULL
    if type(value) is int:
        return _marshal_int(value, at)
    if value is None or value is True or value is False or value is Ellipsis:
        at[0] = b"N" if value is None else b"T" if value is True else b"F" if value is False else b"."
        return at + 1
    if type(value) is tuple or type(value) is list:
        if depth > MAX_DEPTH:
            return NULL
        size = PySequence_Fast_GET_SIZE(value)
        at = _start(at, b"(" if type(value) is tuple else b"[", size)
        for index in range(size):
            at = _marshal(<object>PySequence_Fast_ITEMS(value)[index], at, depth + 1)
            if at is NULL:
                break
        return at
    if type(value) is bytes:
        return _marshal_data(at, b"s", PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
    if type(value) is float:
        at[0] = b"g"
        PyFloat_Pack8(PyFloat_AS_DOUBLE(value), at + 1, 1)
        return at + 9
    if type(value) is not str or PyUnicode_GET_LENGTH(value) > LIMIT:
        return NULL
    if PyUnicode_IS_ASCII(value):
        data = PyUnicode_AsUTF8AndSize(value, &size)
        return _marshal_data(at, b"u", data, size)
    try:
        encoded = (<str>value).encode()  # `PyUnicode_AsUTF8AndSize` would cache the bytes in the user's string.
    except UnicodeEncodeError:  # The string has a lone surrogate.
        return NULL
    return _marshal_data(at, b"u", PyBytes_AS_STRING(encoded), PyBytes_GET_SIZE(encoded))


cdef inline char *_marshal_int(value, char *at) except? NULL:
    cdef int overflow = 0, digits = 0
    cdef long long number = PyLong_AsLongLongAndOverflow(value, &overflow), rest
    if overflow or number == LLONG_MIN:
        return NULL
    if -0x80000000LL <= number <= 0x7FFFFFFF:
        return _start(at, b"i", number)
    rest = -number if number < 0 else number
    while rest:
        store(at + 5 + 2 * digits, rest & 0x7FFF, 2)
        rest >>= 15
        digits += 1
    return _start(at, b"l", -digits if number < 0 else digits) + 2 * digits


cdef inline char *_marshal_data(char *at, char code, const char *data, Py_ssize_t size) noexcept:
    if size > _frame + LIMIT - at:
        return NULL
    at = _start(at, code, size)
    memcpy(at, data, size)
    return at + size


cdef inline char *_start(char *at, char code, long long number) noexcept:
    at[0] = code
    store(at + 1, number, 4)
    return at + 5
