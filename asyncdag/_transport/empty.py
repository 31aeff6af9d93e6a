"""Arrays that are made in shared memory, and so need no copy to leave their process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from .._codec.payloads import LARGE, MAX_VALUE
from .._parts import parts
from .pools import ProcessPool
from .segments import Segments

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """Return a NumPy array to fill and return, as `numpy.empty` does. A large one is in shared memory, if there is any.

    If the method then keeps no reference to it, it reaches a reader on the same machine without a copy.
    """
    import numpy

    plain = numpy.empty(shape, dtype)  # which checks the arguments, and whose pages cost nothing until they are touched
    fits = LARGE <= plain.nbytes <= MAX_VALUE and not plain.dtype.hasobject
    claim = parts[ProcessPool].take(plain.nbytes) if fits else None
    if claim is None or parts[Segments].descriptor_of(claim.segment) is None:
        return plain
    return numpy.ndarray(plain.shape, plain.dtype, claim.view())
