"""`parts`, the registry in which every layer finds the process's mutable state.

Modules keep their state here and not in their own globals, so that `shutdown` and a forked child can drop it. A *part*
is one object, looked up by its class, as in `parts[Backend]`. There are two kinds:

- A session part exists from `init` to `shutdown`. `_session.py` adds these parts and removes them again. Looking one up
  outside a session raises `RuntimeError`.
- A process part derives from `ProcessPart`. It is created at the first lookup, and outlives sessions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class ProcessPart:
    """Base class of the parts that outlive sessions. `parts` creates each on first use, with no arguments."""


class Parts(dict[type, object]):
    """Maps a class to the process's one instance of that class."""

    absence = "asyncdag has been shut down. Call asyncdag.init() and make new actors."
    """The error message for a lookup of a missing session part. A forked child replaces the message."""

    if TYPE_CHECKING:

        def __getitem__(self, kind: Callable[..., T], /) -> T: ...

        def get(self, kind: Callable[..., T], /) -> T | None: ...  # type: ignore[override]

    def __missing__(self, kind: type) -> object:
        if not issubclass(kind, ProcessPart):
            raise RuntimeError(self.absence)
        return self.setdefault(kind, kind())


parts = Parts()
