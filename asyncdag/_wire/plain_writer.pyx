# cython: overflowcheck=False
"""A fast path that pickles plain data without the pickler. `plain_writer.py` describes the interface.

The writer emits the same opcodes as CPython's pickler, in the same order, so `pickle.loads` can read them in any
process. Each `_save` method returns 1 if it has written its value, and 0 to give up and leave the whole top-level value
to the pickler.
"""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy

import copyreg
import sys

from .payloads import LARGE

include "little_endian.pxi"
include "opcodes.pxi"

cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object text, Py_ssize_t *size) except NULL
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyFloat_Pack8(double number, char *place, int little_endian) except -1

cdef enum:
    FIND = 0  # The memo indexes of the two functions that the prelude puts in the memo.
    MAKE_ARRAY = 1
    FRAME_HEADER = 9
    MIN_FRAME = 4  # Pickle writes a shorter body without a FRAME opcode.
    BATCH = 1000  # Pickle adds the items of a container in batches of this many.
    SLACK = 64  # The buffer extends this far past its limit, so that a few opcodes need no bounds check.
    MAX_DEPTH = 24
    FIRST_SLOTS = 128
    SHAPES = 64
    SKIPS_AFTER_MISS = 15

cdef tuple _HOOKS = (
    "__class__",
    "__getnewargs__",
    "__getnewargs_ex__",
    "__getstate__",
    "__new__",
    "__reduce__",
    "__reduce_ex__",
    "__setstate__",
)
cdef object _get_state = object.__getstate__
cdef object _dispatch_table = copyreg.dispatch_table
cdef object _modules = sys.modules


cdef struct Entry:
    PyObject *value
    Py_ssize_t index


@cython.final
cdef class _Memo:
    """A hash table from an object's address to its index in the unpickler's memo. It keeps the objects alive."""

    cdef Entry *entries
    cdef size_t mask, used

    def __cinit__(self):
        self._allocate(FIRST_SLOTS)

    def __dealloc__(self):
        PyMem_Free(self.entries)

    cdef int _allocate(self, size_t slots) except -1:
        cdef Entry *entries = <Entry *>PyMem_Calloc(slots, sizeof(Entry))
        if entries is NULL:
            raise MemoryError
        self.entries, self.mask = entries, slots - 1
        return 0

    cdef inline Entry *find(self, PyObject *value) noexcept:
        """Return an object's entry, or else the empty entry where the object would go."""
        cdef size_t slot = (<unsigned long long><size_t>value * 0x9E3779B97F4A7C15ULL) >> 40
        while True:
            slot &= self.mask
            if self.entries[slot].value is value or self.entries[slot].value is NULL:
                return &self.entries[slot]
            slot += 1

    cdef int add(self, object value, Py_ssize_t index) except -1:
        cdef Entry *old = self.entries
        cdef size_t slot, slots = self.mask + 1
        if 2 * self.used >= slots:
            self._allocate(4 * slots)
            for slot in range(slots):
                if old[slot].value is not NULL:
                    self.find(old[slot].value)[0] = old[slot]
            PyMem_Free(old)
        Py_INCREF(value)
        self.find(<PyObject *>value)[0] = Entry(<PyObject *>value, index)
        self.used += 1
        return 0

    cdef int clear(self) except -1:
        cdef Entry *old = self.entries
        cdef PyObject *value
        cdef size_t slot = 0
        while self.used:
            value = old[slot].value
            if value is not NULL:
                old[slot].value = NULL
                self.used -= 1
                Py_XDECREF(value)
            slot += 1
        if self.mask >= FIRST_SLOTS:  # Shrink the table, or clearing it would be slow for every later small value.
            self._allocate(FIRST_SLOTS)
            PyMem_Free(old)
        return 0


@cython.final
cdef class PlainWriter:
    cdef set _inert
    cdef dict _names, _letters
    cdef object _registered, _letter_of, _array_type
    cdef _Memo _memo
    cdef Py_ssize_t _memoized
    cdef char *_buffer
    cdef char *_body
    cdef char *_at
    cdef char *_limit
    cdef bint _writing
    cdef unsigned char _skips_by_shape[SHAPES]

    def __cinit__(self, bytes prelude, set inert, dict names, registered, letter_of):
        self._inert, self._names, self._registered, self._letter_of = inert, names, registered, letter_of
        self._letters, self._memo = {}, _Memo()
        cdef bytes start = prelude + bytes([PROTO, 5, FRAME])
        cdef Py_ssize_t size = len(start), large = LARGE
        self._buffer = <char *>PyMem_Malloc(size + large + SLACK)
        if self._buffer is NULL:
            raise MemoryError
        memcpy(self._buffer, PyBytes_AS_STRING(start), size)
        self._body = self._buffer + size + 8
        self._limit = self._buffer + large - SLACK

    def __dealloc__(self):
        PyMem_Free(self._buffer)

    def add_array_type(self, kind):
        self._array_type = kind

    def write(self, value):
        # Giving up on a value wastes the work done on it. So after giving up, send the next few values of the same type
        # and length straight to the pickler. That bounds the waste to a few percent.
        cdef unsigned char *skips = &self._skips_by_shape[_shape_of(value) % SHAPES]
        if skips[0]:
            skips[0] -= 1
            return None
        if self._writing:  # A finaliser has re-entered this method.
            return None
        self._writing, self._at, self._memoized = True, self._body, MAKE_ARRAY + 1
        try:
            if self._save(value, 0):
                return self._finish()
            skips[0] = SKIPS_AFTER_MISS
            return None
        finally:
            try:
                self._memo.clear()
            finally:
                self._writing = False

    cdef bytes _finish(self):
        self._put(STOP)
        cdef Py_ssize_t size = self._at - self._body
        if size < MIN_FRAME:
            return self._buffer[: self._body - self._buffer - FRAME_HEADER] + self._body[:size]
        store(self._body - 8, size, 8)
        return PyBytes_FromStringAndSize(self._buffer, self._at - self._buffer)

    # Opcodes

    cdef inline void _put(self, unsigned char opcode) noexcept:
        self._at[0] = <char>opcode
        self._at += 1

    cdef inline void _put_with(self, unsigned char opcode, long long number, int size) noexcept:
        self._put(opcode)
        store(self._at, number, size)
        self._at += size

    cdef inline bint _put_data(self, unsigned char opcode, int width, const char *data, Py_ssize_t size) noexcept:
        if size > self._limit - self._at:
            return False
        self._put_with(opcode, size, width)
        if size:
            memcpy(self._at, data, size)
        self._at += size
        return True

    cdef inline int _memoize(self, value) except -1:
        self._memo.add(value, self._memoized)
        self._memoize_temporary()
        return 1

    cdef inline void _memoize_temporary(self) noexcept:
        """Use up a memo index for an object that exists only in the unpickler, and that nothing refers to again."""
        self._memoized += 1
        self._put(MEMOIZE)

    cdef inline void _put_get(self, Py_ssize_t index) noexcept:
        if index < 256:
            self._put_with(BINGET, index, 1)
        else:
            self._put_with(LONG_BINGET, index, 4)

    cdef inline bint _put_if_memoized(self, value) noexcept:
        cdef Entry *entry = self._memo.find(<PyObject *>value)
        if entry.value is not NULL:
            self._put_get(entry.index)
        return entry.value is not NULL

    cdef inline void _put_int(self, long long number) noexcept:
        cdef int size = 5
        if 0 <= number <= 0xFF:
            self._put_with(BININT1, number, 1)
        elif 0 <= number <= 0xFFFF:
            self._put_with(BININT2, number, 2)
        elif -0x80000000LL <= number <= 0x7FFFFFFF:
            self._put_with(BININT, number, 4)
        else:
            while size < 8 and (number >> (8 * size - 1)) not in (0, -1):
                size += 1
            self._put(LONG1)
            self._put_with(size, number, size)

    cdef inline void _end_tuple(self, Py_ssize_t size) noexcept:
        self._put(TUPLE if size > 3 else TUPLE1 + size - 1)

    # Values

    cdef int _save(self, value, int depth) except -1:
        """Write a value, checking the buffer's limit before and after. At most `SLACK` bytes go unchecked between."""
        return self._at < self._limit and self._save_unchecked(value, depth) and self._at < self._limit

    cdef inline int _save_unchecked(self, value, int depth) except -1:
        cdef int overflow = 0
        cdef long long number
        cdef Py_ssize_t size
        if type(value) is int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            self._put_int(number)
            return not overflow
        if type(value) is float:
            self._put(BINFLOAT)
            PyFloat_Pack8(PyFloat_AS_DOUBLE(value), self._at, 0)
            self._at += 8
            return 1
        if value is None or value is True or value is False:
            self._put(NONE if value is None else NEWTRUE if value is True else NEWFALSE)
            return 1
        if self._put_if_memoized(value):
            return 1
        if type(value) is str:
            return self._save_str(value)
        if depth > MAX_DEPTH:
            return 0
        if type(value) is dict:
            return self._save_dict(<dict>value, depth + 1)
        if type(value) is list:
            return self._save_list(<list>value, depth + 1)
        if type(value) is tuple:
            return self._save_tuple(<tuple>value, depth + 1)
        if type(value) is bytes:
            size = PyBytes_GET_SIZE(value)
            if size < 256:
                return self._put_data(SHORT_BINBYTES, 1, PyBytes_AS_STRING(value), size) and self._memoize(value)
            return self._put_data(BINBYTES, 4, PyBytes_AS_STRING(value), size) and self._memoize(value)
        if type(value) is bytearray:
            size = PyByteArray_GET_SIZE(value)
            return self._put_data(BYTEARRAY8, 8, PyByteArray_AS_STRING(value), size) and self._memoize(value)
        if type(value) is self._array_type:
            return self._save_array(value, depth + 1)
        return self._save_instance(value, depth + 1)

    cdef int _save_str(self, text) except -1:
        cdef Py_ssize_t size
        cdef const char *data
        if PyUnicode_GET_LENGTH(text) > self._limit - self._at:
            return 0
        try:
            data = PyUnicode_AsUTF8AndSize(text, &size)
        except UnicodeEncodeError:  # The string has a lone surrogate.
            return 0
        if size < 256:
            return self._put_data(SHORT_BINUNICODE, 1, data, size) and self._memoize(text)
        return self._put_data(BINUNICODE, 4, data, size) and self._memoize(text)

    cdef int _save_tuple(self, tuple items, int depth) except -1:
        if not items:
            self._put(EMPTY_TUPLE)
            return 1
        if len(items) > 3:
            self._put(MARK)
        for item in items:
            if not self._save(item, depth):
                return 0
        if self._memo.find(<PyObject *>items).value is not NULL:  # The tuple contains itself.
            return 0
        self._end_tuple(len(items))
        return self._memoize(items)

    cdef int _save_list(self, list items, int depth) except -1:
        cdef Py_ssize_t done, size = len(items)
        if size > self._limit - self._at:
            return 0
        self._put(EMPTY_LIST)
        self._memoize(items)
        for done in range(size):
            if size > 1 and done % BATCH == 0:
                if done:
                    self._put(APPENDS)
                self._put(MARK)
            if len(items) != size or not self._save(items[done], depth):
                return 0
        if size:
            self._put(APPENDS if size > 1 else APPEND)
        return 1

    cdef int _save_dict(self, dict items, int depth) except -1:
        cdef Py_ssize_t position = 0, done = 0, size = len(items)
        cdef PyObject *borrowed_key
        cdef PyObject *borrowed_value
        if size and size % BATCH == 0:  # Some versions of pickle end such a dict with an empty batch.
            return 0
        self._put(EMPTY_DICT)
        self._memoize(items)
        while PyDict_Next(items, &position, &borrowed_key, &borrowed_value):
            key, value = <object>borrowed_key, <object>borrowed_value
            if size > 1 and done % BATCH == 0:
                if done:
                    self._put(SETITEMS)
                self._put(MARK)
            done += 1
            if done > size or not (self._save(key, depth) and self._save(value, depth)) or len(items) != size:
                return 0
        if size:
            self._put(SETITEMS if size > 1 else SETITEM)
        return done == size

    cdef int _save_array(self, array, int depth) except -1:
        """Write the pickle of what `arrays.reduce` returns for a small, ordinary array."""
        cdef Py_buffer view
        cdef int axis
        dtype = array.dtype
        if (known := self._letters.get(id(dtype))) is None:
            if (letter := self._letter_of(dtype)) is None:
                return 0
            known = self._letters[id(dtype)] = letter, dtype  # Only the few builtin dtypes get here.
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        try:
            if view.ndim > 8 or not PyBuffer_IsContiguous(&view, b"C"):
                return 0
            self._put_get(MAKE_ARRAY)
            self._put(MARK)
            if not self._put_data(BYTEARRAY8, 8, <const char *>view.buf, view.len):
                return 0
            self._memoize_temporary()
            if not self._save((<tuple>known)[0], depth):
                return 0
            if view.ndim > 3:
                self._put(MARK)
            for axis in range(view.ndim):
                if self._at >= self._limit:
                    return 0
                self._put_int(view.shape[axis])
            if view.ndim:
                self._end_tuple(view.ndim)
                self._memoize_temporary()
            else:
                self._put(EMPTY_TUPLE)
        finally:
            PyBuffer_Release(&view)
        if not self._save("C", depth):
            return 0
        self._put(TUPLE)
        self._memoize_temporary()
        self._put(REDUCE)
        return self._memoize(array)

    cdef int _save_instance(self, value, int depth) except -1:
        """Write the pickle of what `object.__reduce_ex__` returns."""
        kind = type(value)
        if not (self._is_plain(kind) and (self._put_if_memoized(kind) or self._save_class(kind, depth))):
            return 0
        state = _get_state(value)
        if _overrides_a_hook(state[0] if type(state) is tuple else state):
            return 0
        self._put(EMPTY_TUPLE)
        self._put(NEWOBJ)
        self._memoize(value)
        if state is not None:
            if not self._save(state, depth):
                return 0
            self._put(BUILD)
        return 1

    cdef int _save_class(self, kind, int depth) except -1:
        if (name := self._names.get(id(kind))) is None:
            return 0
        if getattr(_modules.get((<tuple>name)[0]), (<tuple>name)[1], None) is not kind:
            return 0
        self._put_get(FIND)
        if not self._save(name, depth):
            return 0
        self._put(REDUCE)
        return self._memoize(kind)

    cdef int _is_plain(self, kind) except -1:
        """Return whether a class has no pickling hooks. This is checked for each instance, as a class can change."""
        if kind not in self._inert or kind in self._registered or kind in _dispatch_table:
            return 0
        for hook in _HOOKS:
            if lookup_in_class(kind, hook) is not lookup_in_class(object, hook):
                return 0
        return has_plain_getattr(kind)


cdef int _overrides_a_hook(attributes) except -1:
    """Return whether an instance's own attributes include a pickling hook, which pickle might call."""
    if attributes is None:
        return 0
    if type(attributes) is not dict:
        return 1
    return "__reduce_ex__" in <dict>attributes or "__reduce__" in <dict>attributes or "__getstate__" in <dict>attributes


cdef inline size_t _shape_of(value) noexcept:
    """Return a cheap hash of a value's type and length."""
    cdef size_t shape = <size_t>(<PyObject *>value).ob_type >> 4
    if type(value) is list:
        shape += len(<list>value)
    elif type(value) is tuple:
        shape += len(<tuple>value)
    elif type(value) is dict:
        shape += len(<dict>value)
    return shape
