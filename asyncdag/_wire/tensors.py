"""Pickling of PyTorch CPU tensors, so that their data is copied only once, arrives writable and keeps its strides."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from .arrays import Lend, numpy
from .exceptions import set_attributes
from .payloads import LARGE, Buffer

SlabSlice: TypeAlias = tuple[tuple[Buffer], int, int]
"""A small tensor's place in a slab: the slab in a 1-tuple, and the start and end offsets of the tensor's bytes.

A slab is one buffer that holds the bytes of many small tensors of the same value.
"""
_Layout: TypeAlias = tuple[Any, tuple[int, ...], tuple[int, ...], bool]
"""A tensor's dtype, shape, strides and `requires_grad`."""

_SMALL = ctypes.c_char * LARGE


def is_tensor(kind: type) -> bool:
    return kind.__name__ == "Tensor" and kind.__module__ == "torch"


def reduce(lend: Lend, copy: Callable[[Any], object], tensor: Any) -> object:
    """Return the value of `__reduce__` for a dense CPU tensor, or `NotImplemented` to leave the tensor to torch.

    A large tensor's memory is passed to `lend`. A small tensor's memory is passed to `copy`, which returns bytes or a
    `SlabSlice`.
    """
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not plain or "numpy" not in sys.modules:
        return NotImplemented
    packed, size = _packed(tensor) if tensor.nbytes else (tensor, 0)
    buffer: object = b""
    # The storage may have been resized to less than the tensor needs. Reading raw memory would then be unsafe, so such
    # a tensor takes the `elif` branch, where torch reports the error.
    if 0 < size < LARGE and packed.storage_offset() * packed.itemsize + size <= packed.untyped_storage().nbytes():
        buffer = copy(_memory_at(packed.data_ptr(), size))
    elif size:
        flat = packed.detach().as_strided((size // packed.itemsize,), (1,))
        # Avoid `.numpy()`, after which the sender's storage could never be resized.
        buffer = lend(memoryview(numpy().from_dlpack(flat.view(torch.uint8))))
    arguments = buffer, _layout(tensor.dtype, tensor.shape, packed.stride(), tensor.requires_grad)
    return (_tensor, arguments, vars(tensor), None, None, set_attributes) if vars(tensor) else (_tensor, arguments)


def _span(tensor: Any) -> int:
    """Return how many elements of storage a tensor spans, from its first element to its last inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _packed(tensor: Any) -> tuple[Any, int]:
    """Return a tensor with no gaps in its storage, copying only if necessary, and the size of its data in bytes.

    The dimensions keep their order in memory, and expanded dimensions stay expanded.
    """
    if tensor._is_zerotensor():  # Autograd makes these tensors, which have no memory.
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
    """Return one shared tuple for all tensors of the same layout, so that a pickle contains the layout only once."""
    return dtype, tuple(shape), strides, requires_grad


def _memory_at(address: int, size: int) -> memoryview:
    """Return a writable view of fewer than `LARGE` bytes at an address.

    The view is a slice of one fixed ctypes array type, because making a type for each size would be slow.
    """
    return memoryview(_SMALL.from_address(address)).cast("B")[:size]


def _tensor(buffer: Buffer | SlabSlice, layout: _Layout) -> Any:
    """Rebuild a tensor. A small tensor gets a copy of the bytes, and a large tensor uses the buffer itself."""
    (torch, cpu), (dtype, shape, strides, requires_grad) = _torch(), layout
    if isinstance(buffer, tuple):
        (slab,), start, end = buffer
        buffer = memoryview(slab)[start:end]
    if len(buffer) < LARGE:  # Copy, because torch can resize only memory that it allocated.
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=cpu, requires_grad=requires_grad)
        _SMALL.from_address(tensor.data_ptr()).raw = buffer  # type: ignore[assignment]  # Any buffer will do.
        return tensor
    # Go through NumPy, which keeps the buffer's memory alive for as long as the tensor's storage.
    flat = torch.from_numpy(numpy().frombuffer(buffer, "u1"))
    return flat.view(dtype).as_strided(shape, strides).detach().requires_grad_(requires_grad)
