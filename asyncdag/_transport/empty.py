"""Arrays that are made in shared memory, and so need no copy to leave their process."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from .._codec.payloads import LARGE, MAX_VALUE
from .._parts import parts
from .pools import ProcessPool
from .segments import Segments

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """Return a NumPy array to fill and return, as `numpy.empty` does. A large one is in shared memory, if there is any.

    If the method then keeps no reference to it, it reaches a reader on the same machine without a copy.
    """
    import numpy

    model = numpy.empty(0, dtype)  # which has the dtype as NumPy would complete it
    sizes = tuple(map(operator.index, shape)) if numpy.iterable(shape) else (operator.index(shape),)  # type: ignore[arg-type]
    size = math.prod(sizes) * model.itemsize
    plain = not model.dtype.hasobject and model.ndim == 1 and min(sizes, default=0) > 0
    claim = parts[ProcessPool].take(size) if plain and LARGE <= size <= MAX_VALUE else None
    if claim is None or parts[Segments].descriptor_of(claim.segment) is None:
        return numpy.empty(sizes, dtype)
    return numpy.ndarray(sizes, model.dtype, claim.view())
