"""The interpreted form of `PlainReader`, which leaves every value to `pickle`.

The compiled form, in `plain_reader.pyx`, is a fast path for unpickling small, simple values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class PlainReader:
    """Unpickles small values. `read(pickled)` returns the value."""

    def __init__(self, prelude: bytes, known: list[Any], load: Callable[[bytes], Any]) -> None:
        """Pickles of plain data begin with `prelude`, which puts the `known` functions in the unpickler's memo.

        `load` is the fallback, which unpickles anything else.
        """
        self.read = load
