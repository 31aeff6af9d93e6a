"""Where lower layers find the process's mutable state, none of which is in a module's globals.

`_session.py` owns the table: it puts a session's parts there, and takes them out again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class ProcessPart:
    """A part that outlives sessions. It is made on first use."""


class Parts(dict[type, object]):
    """One object for each class."""

    absence = "asyncdag has been shut down. Call asyncdag.init() and make new actors."
    """Why a session's parts are not there."""

    if TYPE_CHECKING:

        def __getitem__(self, kind: Callable[..., T], /) -> T: ...

        def get(self, kind: Callable[..., T], /) -> T | None: ...  # type: ignore[override]

    def __missing__(self, kind: type) -> object:
        if not issubclass(kind, ProcessPart):
            raise RuntimeError(self.absence)
        return self.setdefault(kind, kind())


parts = Parts()
