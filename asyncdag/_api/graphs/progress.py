"""`ProgressBar`, which shows how far a `Graph.map` has come."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any


class ProgressBar:
    """A tqdm bar that counts the executions which have ended, and those of them which have failed."""

    def __init__(self, name: str, inputs: object) -> None:
        """The bar has a total if `inputs` has a length. Nothing is shown until `open` is called."""
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            error.add_note("progress=True needs tqdm: pip install tqdm.")
            raise
        self._tqdm = tqdm
        self._name = name
        self._total = _length(inputs)
        self._failed = 0
        self._bar: Any = None

    def open(self) -> None:
        self._bar = self._tqdm(desc=self._name, total=self._total)

    def count(self, *, failed: bool) -> None:
        if failed:
            self._failed += 1
            self._bar.set_postfix_str(f"{self._failed} failed", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _length(inputs: object) -> int | None:
    try:
        return len(inputs) if isinstance(inputs, Sized) else None
    except TypeError:  # A data loader has `__len__` even if its dataset has no length.
        return None
