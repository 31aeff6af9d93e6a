"""The interpreted form of `PlainWriter`, which leaves every value to the pickler.

The compiled form, in `plain_writer.pyx`, is a fast path for pickling small, simple values. The same work in Python
would be slower than the pickler.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any


class PlainWriter:
    """Writes the same bytes as its `ValuePickler` would, for small values whose pickling runs no user code.

    Such *plain* values are made of builtin types, small ordinary arrays, and instances of the classes that the pickler
    has found to be inert (to have no pickling hooks).
    """

    def __init__(
        self,
        prelude: bytes,
        inert: Container[type],
        names: Mapping[int, tuple[str, str]],
        registered: Container[type],
        letter_of: Callable[[Any], str | None],
    ) -> None:
        """`inert`, `names` and `registered` are the pickler's own tables, which the pickler keeps updating.

        `letter_of` returns the character code of an array's dtype, or `None` if the array is not plain.
        """

    def add_array_type(self, kind: type) -> None:
        """Tell the writer NumPy's array type. The pickler calls this when it first meets an array."""

    def write(self, value: object) -> bytes | None:
        """Return the prelude followed by the value's pickle, or `None` if the pickler must handle the value."""
        return None
