"""Pickling of NumPy arrays, so that their data is copied only once and arrives writable.

NumPy is optional, so arrays are recognised by the name of their type, and NumPy is imported only when it is needed.
"""

from __future__ import annotations

import functools
import importlib
import marshal
from collections.abc import Callable
from typing import Any, TypeAlias

from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload

Lend: TypeAlias = Callable[[memoryview], object]
"""Takes a view of an object's memory, and returns what to pickle so that the receiver gets a writable copy."""


def reduce(lend: Lend, array: Any) -> object:
    """Return the value of `__reduce__` for an array. Empty arrays and unusual dtypes are left to NumPy."""
    dtype = array.dtype
    if array.nbytes < LARGE and _is_ordinary(array):
        return make_array, (bytearray(array.data), dtype.char, array.shape, "C")
    if dtype.hasobject or dtype.kind not in "biufcmMSUV" or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.fnc else "C"
    memory = memoryview(array.ravel(order).view("u1"))
    return make_array, (lend(memory), dtype.str if dtype.isbuiltin == 1 else dtype, array.shape, order)


def letter_of(dtype: Any) -> str | None:
    """Return a dtype's character code if that code alone describes the dtype, and otherwise `None`."""
    return dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else None


def _is_ordinary(array: Any) -> bool:
    """Return whether an array can be rebuilt from just its bytes, its shape and its dtype's character code."""
    return bool(letter_of(array.dtype) and array.flags.c_contiguous)


def bare_array(array: Any) -> BufferPayload | None:
    """Encode a large, ordinary array without pickle. Return `None` for any other value.

    Copying a large array evicts pickle's code from the CPU cache, which would make even a short pickle slow.
    """
    if not (is_array(type(array)) and LARGE <= array.nbytes <= MAX_VALUE and _is_ordinary(array)):
        return None
    return BufferPayload([marshal.dumps((array.dtype.char, array.shape), 2)], [array.data.cast("B")], [])


def unwrap_array(payload: BufferPayload) -> Any:
    """Decode a payload that `bare_array` made."""
    dtype, shape = marshal.loads(payload.chunks[0])
    return make_array(payload.buffers[0], dtype, shape, "C")


def is_array(kind: type) -> bool:
    return kind.__name__ == "ndarray" and kind.__module__ == "numpy"


def make_array(buffer: Buffer, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    """Return an array that uses `buffer` as its memory, without copying it."""
    return numpy().ndarray(shape, dtype, buffer, 0, None, order)


@functools.cache
def numpy() -> Any:
    return importlib.import_module("numpy")
