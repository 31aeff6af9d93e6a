"""`Recorder`, the interface through which a durable run takes over the work that its function starts.

A durable run's function is replayed from a history, so nothing that it starts may go to the engine unrecorded. `.bind`
reaches the run through `BINDER`. Everything else that starts work first looks in `RECORDER`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from .._errors import Error


class Recorder(Protocol):
    """The durable run whose function is running. `_durable/binder.py` implements it."""

    def call(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool
    ) -> Any:
        """Make `function(*args, **kwargs)` a step of the run. Return a coroutine, or with `streams` a `Stream`."""

    async def resolve(self, value: Any) -> Any:
        """Do the work of `asyncdag.resolve`."""


RECORDER: ContextVar[Recorder | None] = ContextVar("asyncdag.recorder", default=None)


def not_replayable(what: str) -> Error:
    return Error(
        f"{what} in a durable run's function, where it could not be replayed. "
        "Put it in a node, or in a function that is given to asyncdag.record."
    )


def refuse_in_a_run(what: str) -> None:
    """Raise if this is a durable run's function. `what` is a clause, such as "current_state() was called"."""
    if RECORDER.get() is not None:
        raise not_replayable(what)
