"""Pickling NumPy arrays and CPU tensors with one copy, so that they arrive writable."""

from __future__ import annotations

import ctypes
import functools
import importlib
import marshal
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from .exceptions import set_attributes
from .payloads import LARGE, MAX_VALUE, Buffer, BufferPayload

Lend: TypeAlias = Callable[[memoryview], object]
_Layout: TypeAlias = tuple[Any, tuple[int, ...], tuple[int, ...], bool]
Reducer: TypeAlias = Callable[[Any, Lend], object]


def reducer_for(kind: type) -> Reducer | None:
    if _is_array(kind):
        return _reduce_array
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        return _reduce_tensor
    return None


def _reduce_array(array: Any, lend: Lend) -> object:
    dtype = array.dtype
    if array.nbytes < LARGE and _is_ordinary(array):
        return make_array, (bytearray(array.data), dtype.char, array.shape, "C")
    if dtype.hasobject or dtype.kind not in "biufcmMSUV" or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.fnc else "C"
    memory = memoryview(array.ravel(order).view("u1"))
    return make_array, (lend(memory), dtype.str if dtype.isbuiltin == 1 else dtype, array.shape, order)


def _is_ordinary(array: Any) -> bool:
    """Return whether its bytes, its shape and one letter say all about an array."""
    dtype = array.dtype
    return bool(dtype.isbuiltin == 1 and dtype.kind in "biufc" and array.flags.c_contiguous)


def bare_array(array: Any) -> BufferPayload | None:
    """Return a payload with no pickle for a large, ordinary array: after such a copy, pickle's code is out of cache."""
    if not (_is_array(type(array)) and LARGE <= array.nbytes <= MAX_VALUE and _is_ordinary(array)):
        return None
    return BufferPayload([marshal.dumps((array.dtype.char, array.shape), 2)], [array.data.cast("B")], [])


def unwrap_array(payload: BufferPayload) -> Any:
    dtype, shape = marshal.loads(payload.chunks[0])
    return make_array(payload.buffers[0], dtype, shape, "C")


def _is_array(kind: type) -> bool:
    return kind.__name__ == "ndarray" and kind.__module__ == "numpy"


def make_array(buffer: Buffer, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    return _numpy().ndarray(shape, dtype, buffer, 0, None, order)


@functools.cache
def _numpy() -> Any:
    return importlib.import_module("numpy")


def _reduce_tensor(tensor: Any, lend: Lend) -> object:
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not plain or "numpy" not in sys.modules:
        return NotImplemented
    packed, size = _packed(tensor) if tensor.nbytes else (tensor, 0)
    buffer: object = b""
    # Its storage may have been shrunk under it, which the other way reports.
    if 0 < size < LARGE and packed.storage_offset() * packed.itemsize + size <= packed.untyped_storage().nbytes():
        buffer = ctypes.string_at(packed.data_ptr(), size)
    elif size:
        flat = packed.detach().as_strided((size // packed.itemsize,), (1,))
        # Not `.numpy()`, after which the sender's storage could never be resized.
        buffer = lend(memoryview(_numpy().from_dlpack(flat.view(torch.uint8))))
    arguments = buffer, _layout(tensor.dtype, tensor.shape, packed.stride(), tensor.requires_grad)
    return (_tensor, arguments, vars(tensor), None, None, set_attributes) if vars(tensor) else (_tensor, arguments)


def _span(tensor: Any) -> int:
    """Return how many elements of its storage lie between a tensor's first and its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _packed(tensor: Any) -> tuple[Any, int]:
    """Return the tensor, copied if it has gaps, and its bytes. Its dimensions keep their order, and stay expanded."""
    if tensor._is_zerotensor():  # autograd makes these, and they have no memory
        tensor = sys.modules["torch"].zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.is_contiguous():
        return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor, tensor.nbytes
    strides = tensor.stride()
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    core = tensor.detach().as_strided(sizes, strides).resolve_conj().resolve_neg()
    if _span(core) > core.numel():
        core = core.clone()
    return core.expand(tensor.shape), _span(core) * core.itemsize


@functools.cache
def _torch() -> tuple[Any, Any]:
    torch = importlib.import_module("torch")
    return torch, torch.device("cpu")


@functools.lru_cache(256)
def _layout(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool) -> _Layout:
    """Return the same object for like tensors, so that a pickle has it once."""
    return dtype, tuple(shape), strides, requires_grad


def _tensor(buffer: Buffer, layout: _Layout) -> Any:
    (torch, cpu), (dtype, shape, strides, requires_grad) = _torch(), layout
    if len(buffer) < LARGE:  # torch resizes only memory of its own
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=cpu, requires_grad=requires_grad)
        ctypes.memmove(tensor.data_ptr(), bytes(buffer), len(buffer))
        return tensor
    # Through NumPy, which keeps the buffer's memory alive for as long as the tensor's storage.
    flat = torch.from_numpy(_numpy().frombuffer(buffer, "u1"))
    return flat.view(dtype).as_strided(shape, strides).detach().requires_grad_(requires_grad)
