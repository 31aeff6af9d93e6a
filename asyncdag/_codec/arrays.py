"""Pickling NumPy arrays and CPU tensors with one copy, so that they arrive writable."""

from __future__ import annotations

import functools
import importlib
import marshal
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload

Lend: TypeAlias = Callable[[memoryview], object]


def reducer_for(kind: type) -> Callable[[Any, Lend], object] | None:
    if is_array(kind):
        return _reduce_array
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        return _reduce_tensor
    return None


def _reduce_array(array: Any, lend: Lend) -> object:
    dtype = array.dtype
    if dtype.hasobject or dtype.kind not in "biufcmMSUV" or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.fnc else "C"
    memory = memoryview(array.ravel(order).view("u1"))
    return _array, (lend(memory), dtype.str if dtype.isbuiltin == 1 else dtype, array.shape, order)


def bare_array(array: Any) -> BufferPayload | None:
    """Return a payload with no pickle for a large, ordinary array: after such a copy, pickle's code is out of cache."""
    ordinary = array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1 and array.flags.c_contiguous
    if not ordinary or not LARGE <= array.nbytes <= MAX_VALUE:
        return None
    return BufferPayload([marshal.dumps((array.dtype.str, array.shape), 2)], [array.data.cast("B")], [])


def unwrap_array(payload: BufferPayload) -> Any:
    dtype, shape = marshal.loads(payload.chunks[0])
    return _array(payload.buffers[0], dtype, shape, "C")


def is_array(kind: type) -> bool:
    return kind.__name__ == "ndarray" and kind.__module__ == "numpy"


def _array(buffer: Buffer, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    return _numpy().ndarray(shape, dtype, buffer, 0, None, order)


@functools.cache
def _numpy() -> Any:
    return importlib.import_module("numpy")


def _reduce_tensor(tensor: Any, lend: Lend) -> object:
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not plain or vars(tensor) or not tensor.numel() or "numpy" not in sys.modules:
        return NotImplemented
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    memory = memoryview(flat.view(torch.uint8).numpy())
    return _tensor, (lend(memory), tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _tensor(buffer: Buffer, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    # Through NumPy, which keeps the buffer's memory alive for as long as the tensor's storage.
    flat = torch.from_numpy(_numpy().frombuffer(buffer, "u1"))
    return flat.view(dtype).reshape(shape).detach().requires_grad_(requires_grad)
