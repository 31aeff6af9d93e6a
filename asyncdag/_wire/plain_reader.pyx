# cython: overflowcheck=False
"""A fast path that unpickles plain data without creating an unpickler. `plain_reader.py` describes the interface.

The reader knows only the opcodes that `PlainWriter` uses. If it meets anything else, including corrupt bytes, it gives
up and starts again with `pickle`. Starting again has no side effects, because the objects made so far are all of
classes that define no `__new__`, `__setstate__` or `__del__`.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memcmp

import sys

include "little_endian.pxi"
include "opcodes.pxi"

cdef extern from "Python.h":
    double PyFloat_Unpack8(const char *place, int little_endian) except? -1

cdef enum:
    MAX_SIZE = 16 * 1024  # For a larger pickle, creating an unpickler is a small part of the cost.
    MAX_OBJECTS = 2048
    MAX_MARKS = 64

cdef enum Outcome:
    ERROR = -1
    GIVE_UP
    GO_ON
    FINISHED

cdef object _intern = sys.intern
cdef object _new = object.__new__
cdef PyObject *_object_setattr = lookup_in_class(object, "__setattr__")


cdef struct Machine:  # Pickle's stack machine. It owns a reference to each object on its stack and in its memo.
    const unsigned char *at
    const unsigned char *end
    Py_ssize_t height, memoized, marked
    Py_ssize_t floor  # The stack's height at the latest MARK. Nothing below this may be popped.
    Py_ssize_t marks[MAX_MARKS]
    PyObject *stack[MAX_OBJECTS]
    PyObject *memo[MAX_OBJECTS]


@cython.final
cdef class PlainReader:
    cdef bytes _start
    cdef list _known
    cdef object _load

    def __cinit__(self, bytes prelude, list known, load):
        self._start, self._known, self._load = prelude + bytes([PROTO, 5, FRAME]), known.copy(), load

    def read(self, bytes pickled not None):
        cdef Machine machine
        cdef Outcome outcome = GO_ON
        cdef Py_ssize_t index, size = PyBytes_GET_SIZE(pickled), start = PyBytes_GET_SIZE(self._start)
        cdef const char *data = PyBytes_AS_STRING(pickled)
        if start + 8 < size <= MAX_SIZE and not memcmp(data, PyBytes_AS_STRING(self._start), start):
            machine.at, machine.end = <const unsigned char *>data + start, <const unsigned char *>data + size
            machine.height = machine.memoized = machine.marked = machine.floor = 0
            if _take(&machine, 8) != size - start - 8:
                outcome = GIVE_UP
            try:
                for function in self._known:
                    _memoize(&machine, function)
                while outcome == GO_ON:
                    outcome = _step(&machine, self._known)
                if outcome == FINISHED:
                    return <object>machine.stack[0]
            finally:
                _drop(&machine, 0)
                for index in range(machine.memoized):
                    Py_XDECREF(machine.memo[index])
        return self._load(pickled)


cdef inline Outcome _step(Machine *machine, list known) except ERROR:
    """Execute one opcode."""
    if machine.at == machine.end or machine.height == MAX_OBJECTS:
        return GIVE_UP
    cdef unsigned char opcode = machine.at[0]
    cdef Py_ssize_t size, count = machine.height - machine.floor
    cdef long long number
    machine.at += 1
    if opcode == MEMOIZE:
        return _memoize(machine, _top(machine, 0)) if count else GIVE_UP
    if opcode in (BININT1, BININT2, BININT):
        number = _take(machine, 1 if opcode == BININT1 else 2 if opcode == BININT2 else 4)
        return GIVE_UP if number < 0 else _push(machine, <int>number)
    if opcode in (SHORT_BINUNICODE, SHORT_BINBYTES):
        return _push_data(machine, opcode, _take(machine, 1))
    if opcode in (BINUNICODE, BINBYTES):
        return _push_data(machine, opcode, _take(machine, 4))
    if opcode == BYTEARRAY8:
        return _push_data(machine, opcode, _take(machine, 8))
    if opcode in (BINGET, LONG_BINGET):
        number = _take(machine, 1 if opcode == BINGET else 4)
        return _push(machine, <object>machine.memo[number]) if 0 <= number < machine.memoized else GIVE_UP
    if opcode == BINFLOAT:
        if machine.end - machine.at < 8:
            return GIVE_UP
        machine.at += 8
        return _push(machine, PyFloat_Unpack8(<const char *>machine.at - 8, 0))
    if opcode == LONG1:
        size = _take(machine, 1)
        if not 0 < size <= min(8, machine.end - machine.at):
            return GIVE_UP
        number = <long long>(<unsigned long long>_take(machine, size) << (64 - 8 * size))
        return _push(machine, number >> (64 - 8 * size))
    if opcode in (NONE, NEWTRUE, NEWFALSE):
        return _push(machine, None if opcode == NONE else True if opcode == NEWTRUE else False)
    if opcode in (EMPTY_TUPLE, EMPTY_LIST, EMPTY_DICT):
        return _push(machine, () if opcode == EMPTY_TUPLE else [] if opcode == EMPTY_LIST else {})
    if opcode == MARK:
        if machine.marked == MAX_MARKS:
            return GIVE_UP
        machine.marks[machine.marked], machine.floor = machine.floor, machine.height
        machine.marked += 1
        return GO_ON
    if opcode in (TUPLE, APPENDS, SETITEMS):
        if not machine.marked:
            return GIVE_UP
        machine.marked -= 1
        machine.floor = machine.marks[machine.marked]
        if opcode == TUPLE:
            return _make_tuple(machine, count)
        return _append(machine, count) if opcode == APPENDS else _set_items(machine, count)
    if opcode in (TUPLE1, TUPLE2, TUPLE3):
        return _make_tuple(machine, opcode - TUPLE1 + 1)
    if opcode == APPEND:
        return _append(machine, 1)
    if opcode == SETITEM:
        return _set_items(machine, 2)
    if opcode == STOP:
        return FINISHED if machine.height == 1 and not machine.marked else GIVE_UP
    if count < 2:
        return GIVE_UP
    first, second = _top(machine, 1), _top(machine, 0)
    if opcode == BUILD:
        _drop(machine, machine.height - 1)
        return _set_state(first, second) if _is_plain(type(first)) else GIVE_UP
    if type(second) is not tuple:
        return GIVE_UP
    _drop(machine, machine.height - 2)
    if opcode == NEWOBJ and isinstance(first, type) and not second and _is_plain(first):
        return _push(machine, _new(first))
    for function in known if opcode == REDUCE else ():
        if function is first:
            return _push(machine, function(*second))
    return GIVE_UP


cdef inline long long _take(Machine *machine, Py_ssize_t size) noexcept:
    """Read an unsigned integer of `size` bytes. Return -1 if the input is too short."""
    if machine.end - machine.at < size:
        return -1
    machine.at += size
    return <long long>load(<const char *>machine.at - size, size)


cdef inline object _top(Machine *machine, Py_ssize_t depth):
    return <object>machine.stack[machine.height - 1 - depth]


cdef inline Outcome _push(Machine *machine, value) noexcept:
    Py_INCREF(value)
    machine.stack[machine.height] = <PyObject *>value
    machine.height += 1
    return GO_ON


cdef inline void _drop(Machine *machine, Py_ssize_t height) noexcept:
    """Pop objects until the stack has this height."""
    while machine.height > height:
        machine.height -= 1
        Py_XDECREF(machine.stack[machine.height])


cdef inline Outcome _memoize(Machine *machine, value) noexcept:
    if machine.memoized == MAX_OBJECTS:
        return GIVE_UP
    Py_INCREF(value)
    machine.memo[machine.memoized] = <PyObject *>value
    machine.memoized += 1
    return GO_ON


cdef Outcome _push_data(Machine *machine, unsigned char opcode, long long size) except ERROR:
    cdef const char *data = <const char *>machine.at
    if not 0 <= size <= machine.end - machine.at:
        return GIVE_UP
    machine.at += size
    if opcode in (SHORT_BINUNICODE, BINUNICODE):
        return _push(machine, PyUnicode_DecodeUTF8(<char *>data, size, b"surrogatepass"))
    if opcode == BYTEARRAY8:
        return _push(machine, PyByteArray_FromStringAndSize(<char *>data, size))
    return _push(machine, PyBytes_FromStringAndSize(data, size))


cdef Outcome _make_tuple(Machine *machine, Py_ssize_t count) except ERROR:
    cdef Py_ssize_t index
    if machine.height - count < machine.floor:
        return GIVE_UP
    made = PyTuple_New(count)
    machine.height -= count
    for index in range(count):  # The tuple takes over the stack's references.
        PyTuple_SET_ITEM(made, index, <object>machine.stack[machine.height + index])
    return _push(machine, made)


cdef Outcome _append(Machine *machine, Py_ssize_t count) except ERROR:
    cdef Py_ssize_t index
    if machine.height - count <= machine.floor or type(target := _top(machine, count)) is not list:
        return GIVE_UP
    items = PyList_New(count)
    machine.height -= count
    for index in range(count):
        PyList_SET_ITEM(items, index, <object>machine.stack[machine.height + index])
    (<list>target).extend(items)
    return GO_ON


cdef Outcome _set_items(Machine *machine, Py_ssize_t count) except ERROR:
    cdef Py_ssize_t index, first = machine.height - count
    if count % 2 or first <= machine.floor or type(target := _top(machine, count)) is not dict:
        return GIVE_UP
    for index in range(first, machine.height, 2):
        (<dict>target)[<object>machine.stack[index]] = <object>machine.stack[index + 1]
    _drop(machine, first)
    return GO_ON


cdef bint _is_plain(kind) noexcept:
    """Return whether instances of a class can be created, filled and discarded without running the class's code."""
    return (
        has_plain_getattr(kind)
        and lookup_in_class(kind, "__new__") is <PyObject *>_new
        and lookup_in_class(kind, "__setstate__") is NULL
        and lookup_in_class(kind, "__del__") is NULL
    )


cdef Outcome _set_state(instance, state) except ERROR:
    """Execute BUILD: set an instance's `__dict__` and slots from its pickled state."""
    slots = None
    if type(state) is tuple and len(<tuple>state) == 2:
        state, slots = <tuple>state
        if type(slots) is not dict or lookup_in_class(type(instance), "__setattr__") is not _object_setattr:
            return GIVE_UP
    if state is not None:
        if type(state) is not dict or type(attributes := instance.__dict__) is not dict:
            return GIVE_UP
        for name, value in (<dict>state).items():
            (<dict>attributes)[_intern(name) if type(name) is str else name] = value
    if slots is not None:
        for name, value in (<dict>slots).items():
            setattr(instance, name, value)
    return GO_ON
