"""`FailureTracker`, which makes sure that no node's failure goes unnoticed, and the errors that are this engine's own.

A failure is *handled* once a wait that depended on it has raised or been cancelled. A failure that is still unhandled
when the function ends fails the execution.

A handled failure may never have been *raised*, as when a wait for two failed nodes raises only the first exception.
Failures that were never raised are logged when the execution ends.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..._errors import Error, RecoveryFailed
from ..._wire.failures import SHUT_DOWN, Cause, Failure

MakeError: TypeAlias = Callable[[], BaseException]
"""Makes a new exception at each call. A stored exception would keep frames alive through its traceback."""

_MAX_UNRAISED = 100

logger = logging.getLogger("asyncdag")


class TrackedFailure:
    """A `MakeError` for one failure, which also records that the failure has been raised."""

    __slots__ = ("_make", "_unraised", "failure", "stream_errors")

    def __init__(self, failure: Failure, make: MakeError, unraised: dict[str, Failure]) -> None:
        self.failure = failure
        self.stream_errors: Sequence[set[str]] = ()
        """The `HeldValue.handled_errors` of each stream that the failed subgraph reads."""
        self._make = make
        self._unraised = unraised

    def __call__(self) -> BaseException:
        self._unraised.pop(self.failure.summary, None)
        return self._make()

    def is_handled_stream_error(self) -> bool:
        """Return whether this is a stream's exception that has been handled through another reader of the stream."""
        return any(self.failure.summary in stream_errors for stream_errors in self.stream_errors)


class FailureTracker:
    """The failures of one execution that have not been handled, or have not been raised."""

    __slots__ = ("_unraised", "unhandled")

    def __init__(self) -> None:
        self.unhandled: dict[object, TrackedFailure] = {}
        """The failures that would fail the execution at its end, by the subgraph in which each began."""
        self._unraised: dict[str, Failure] = {}
        """The failures that would be logged at the execution's end, by their summaries."""

    def add(self, failure: Failure, make: MakeError | None = None) -> TrackedFailure:
        """Note a failure as not raised yet, and return what makes its exception. `make` overrides `failure.error`."""
        if len(self._unraised) < _MAX_UNRAISED and failure.cause is not Cause.CLOSED and failure is not SHUT_DOWN:
            self._unraised.setdefault(failure.summary, failure)
        return TrackedFailure(failure, make or failure.error, self._unraised)

    def first_unhandled(self) -> MakeError | None:
        """Return the error that the execution is to fail with, now that its function has ended, if there is one."""
        return next((tracked for tracked in self.unhandled.values() if not tracked.is_handled_stream_error()), None)

    def log_unraised(self, graph: str) -> None:
        """Log a warning for each failure that was never raised, and forget all the failures."""
        for failure in self._unraised.values():
            where = f", in {failure.exception.where}" if failure.exception else ""
            text = failure.traceback.rstrip() or failure.message
            logger.warning("An execution of %s has ended without seeing this failure%s:\n%s", graph, where, text)
        self._unraised.clear()
        self.unhandled.clear()


def used_too_late(name: str) -> Error:
    return Error(f"The node {name} was dropped before the wait for it began. Keep it until it has been awaited.")


def was_cancelled(name: str, streams: bool) -> Error:
    if streams:
        return Error(f"The stream of {name} was closed when its last reader left. Bind the method again.")
    return Error(
        f"The node {name} was cancelled, as nothing needed it any more. "
        "Bind the method again, or put asyncio.shield around a wait that may be cancelled."
    )


def would_mix(name: str, cause: Failure | None) -> RecoveryFailed:
    """Return the error for a recovery that would mix two results of the node `name`.

    With a `cause`, the node has not run again, because its results could not have been compared. Without one, it has
    run again and given another result.
    """
    event = (
        "would have to run again, and a stream or a copy=False value cannot be compared with its first result"
        if cause
        else "had to run again, and gave another result"
    )
    error = RecoveryFailed(
        f"The node {name} {event}. The function has already used the first result, or something that was made from "
        "it, and an execution never mixes the two."
    )
    error.__cause__ = cause.error() if cause else None
    return error
