"""`asyncdag.empty`, which allocates an array in shared memory, so that sending it needs no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from ..._parts import parts
from ..._wire.payloads import LARGE, MAX_VALUE
from .pools import ProcessSegmentPool
from .segments import Segments

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_NEEDS_INIT = 0x08
"""The flag of the dtypes that `numpy.empty` zeroes, such as strings. Only NumPy's C API names it: `NPY_NEEDS_INIT`."""


def empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """Return an uninitialised NumPy array in shared memory, for a method to fill and return.

    Use it as you would `numpy.empty`. An ordinary large result is copied once on its way to another actor. If a method
    returns this array, or a slice or `torch.from_numpy` of it, and keeps no other reference to it, a reader on the same
    machine gets the memory itself, with no copy. This saves nothing for the arguments of a call or an execution, which
    are always copied.

    You get an ordinary array, which behaves the same, if the array is smaller than 64 KiB or larger than 8 GiB, if its
    dtype holds Python objects, or if no shared memory is available. `ASYNCDAG_SHM_BYTES` caps a process's shared
    memory.

    Args:
        shape: The array's shape, as an integer or a sequence of integers.
        dtype: The type of the array's elements.

    Returns:
        A writable array. Its contents are arbitrary, except that a dtype which `numpy.empty` clears, such as a string,
        is cleared.

    Raises:
        TypeError: If `numpy.empty` does not understand the shape or the dtype.
        ValueError: If `numpy.empty` refuses the shape, for example because a dimension is negative.

    Example:
        ```python
        import numpy as np

        import asyncdag


        class Camera(asyncdag.Actor):
            async def capture(self):
                image = asyncdag.empty((1024, 1024), np.float32)
                image[:] = 0.5
                return image


        image = await Camera.remote().capture()
        print(image.shape, image.mean())
        ```

        ```text
        (1024, 1024) 0.5
        ```
    """
    import numpy

    # NumPy validates the arguments. If this array is not returned, its untouched pages have cost no memory.
    plain = numpy.empty(shape, dtype)
    fits = LARGE <= plain.nbytes <= MAX_VALUE and not plain.dtype.hasobject
    claim = parts[ProcessSegmentPool].take(plain.nbytes) if fits else None
    if claim is None or parts[Segments].descriptor_of(claim.segment) is None:
        return plain
    memory = claim.view()
    if plain.dtype.flags & _NEEDS_INIT:
        numpy.ndarray(plain.nbytes, numpy.uint8, memory).fill(0)
    return numpy.ndarray(plain.shape, plain.dtype, memory)
