"""`Failure`, which says why a call or an attempt failed, as data.

Unlike an exception, a failure can always be sent and can safely be shared. Each caller makes a new exception of its own
from it, with `Failure.error`.
"""

from __future__ import annotations

import enum
import traceback
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from .._errors import ActorDiedError, Error, GraphClosedError, LinkLostError, RemoteTraceback
from .exceptions import encode_partly, set_attributes
from .payloads import Payload
from .values import decode, encode

T = TypeVar("T")


class Cause(enum.Enum):
    """The kinds of failure. Each has a constructor on `Failure`, whose message explains it."""

    RAISED = enum.auto()
    DIED = enum.auto()
    LINK_LOST = enum.auto()
    UNREACHABLE = enum.auto()
    CLOSED = enum.auto()


_ERRORS: Mapping[Cause, type[Error]] = {
    Cause.DIED: ActorDiedError,
    Cause.LINK_LOST: LinkLostError,
    Cause.UNREACHABLE: LinkLostError,
    Cause.CLOSED: GraphClosedError,
}


class _Raised(NamedTuple):
    """A pickled exception, with enough text to report the exception if it cannot be pickled or unpickled."""

    where: str
    summary: str
    traceback: str
    notes: list[str]
    pickled: Payload
    flaw: str
    """Why `pickled` is missing, as a phrase for an error message. It is empty if the exception was pickled."""

    def restore(self) -> Exception:
        """Return a new copy of the exception, or else an `Error` that describes it, with the remote traceback."""
        cause = RemoteTraceback(f"\n{self.traceback.rstrip()}")
        attributes: dict[str, object] = {"__notes__": list(self.notes), "__cause__": cause}
        flaw = self.flaw or "does not unpickle as an exception"
        try:
            if isinstance(error := decode(self.pickled), Exception):
                set_attributes(error, attributes)
                return error
        except KeyboardInterrupt:
            raise
        except BaseException as reason:
            flaw = f"cannot be unpickled ({text_of(reason)})"
        stand_in = Error(f"{self.where} raised {self.summary}, which {flaw}.")
        set_attributes(stand_in, attributes)
        return stand_in


class Failure(NamedTuple):
    """Why a call or an attempt failed."""

    cause: Cause
    message: str = ""
    exception: _Raised | None = None
    """The exception that was raised. It is either the failure itself, or the cause of an actor's death."""
    partition: int = 0
    """If a node raised the exception: the port of that node's partition.

    A node that only passes on the exception of a stream that it reads does not count. The stream's producer does.
    """
    node: int | None = None
    """The id of the node that raised the exception."""
    final: bool = False
    """Whether a retry is forbidden, whatever `retry_on` says."""

    @classmethod
    def raised(cls, error: BaseException, where: str) -> Failure:
        """Describe an exception. This never raises, whatever the exception's own methods do."""
        return cls(Cause.RAISED, "", _describe(error, where))

    @classmethod
    def died(cls, actor: str, reason: str = "") -> Failure:
        return cls(Cause.DIED, f"Actor {actor} has died: {reason or 'its process has ended'}".rstrip(".") + ".")

    @classmethod
    def died_of(cls, actor: str, raised: Failure) -> Failure:
        """Describe a death that an exception caused. If `raised` has a message, the message names what raised."""
        culprit = raised.message or "its __init__ or its lifespan"
        return cls(Cause.DIED, f"Actor {actor} has died, as {culprit} raised", raised.exception)

    @classmethod
    def link_lost(cls, actor: str) -> Failure:
        return cls(Cause.LINK_LOST, f"A link to actor {actor} was lost. What it carried may or may not have run.")

    @classmethod
    def unreachable(cls, actor: str, reason: str) -> Failure:
        return cls(Cause.UNREACHABLE, f"Actor {actor} has not died, but no link to it can be made ({reason}).")

    @classmethod
    def closed(cls, graph: str) -> Failure:
        return cls(Cause.CLOSED, f"The graph {graph} has been closed. Compile it again to use it.")

    @property
    def is_fault(self) -> bool:
        """Whether the cause is a death or a lost link, which another attempt may get past."""
        return self.cause in (Cause.DIED, Cause.LINK_LOST)

    @property
    def summary(self) -> str:
        return self.exception.summary if self.exception else self.message

    @property
    def traceback(self) -> str:
        return self.exception.traceback if self.exception else ""

    def error(self) -> Exception:
        """Return a new exception for the caller to raise. This unpickles users' objects, and so may run their code."""
        if self.exception is None:
            return _ERRORS[self.cause](self.message)
        raised = self.exception.restore()
        if self.cause is Cause.RAISED:
            return raised
        error = _ERRORS[self.cause](f"{self.message} {_name_of(raised)}: {text_of(raised)}")
        set_attributes(error, {"__cause__": raised})
        return error

    def pack(self) -> Payload:
        return encode(self, True)

    @staticmethod
    def unpack(payload: Payload) -> Failure:
        failure: Failure = decode(payload)
        return failure


class Forwarded(Exception):
    """Raised by an internal node to report another node's failure unchanged."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


SHUT_DOWN = Failure(Cause.DIED, "asyncdag was shut down while this was in flight.")


def _or_else(describe: Callable[[], T], default: T) -> T:
    """Return `describe()`, or `default` if that raises. A user's exception can override almost anything."""
    try:
        return describe()
    except BaseException:
        return default


def _name_of(error: BaseException) -> str:
    return _or_else(lambda: "".join(type(error).__name__), "<nameless exception>")


def text_of(error: BaseException) -> str:
    """Return `str(error)` as a plain string, without ever raising."""
    return _or_else(lambda: "".join(str(error)), "<exception str() failed>")


def traceback_of(error: BaseException) -> types.TracebackType | None:
    """Return an exception's traceback, bypassing any `__getattribute__` that its class defines."""
    found: types.TracebackType | None = object.__getattribute__(error, "__traceback__")
    return found


def _describe(error: BaseException, where: str) -> _Raised:
    summary = f"{_name_of(error)}: {text_of(error)}"
    frames = _or_else(lambda: "".join(traceback.format_tb(traceback_of(error))), "")
    text = _or_else(lambda: "".join(traceback.format_exception(error)), frames + summary)
    summary = _or_else(lambda: traceback.format_exception_only(error)[0].strip(), summary)
    notes = [*_or_else(lambda: _notes(error), list[str]()), f"Raised in {where}."]
    if not issubclass(type(error), Exception) or issubclass(type(error), StopAsyncIteration | StopIteration):
        # If the caller raised this exception unchanged, it would cancel the caller's task, end the caller's process, or
        # be mistaken for the end of a stream.
        return _Raised(where, summary, text, notes, None, "cannot be raised in its caller")
    try:
        return _Raised(where, summary, text, notes, encode(error, True), "")
    except BaseException as reason:
        flaw = f"cannot be pickled ({text_of(reason)})"
    try:
        pickled, left_out = encode_partly(error, encode)
    except BaseException:
        return _Raised(where, summary, text, notes, None, flaw)
    return _Raised(where, summary, text, [*notes, *left_out], pickled, "")


def _notes(error: BaseException) -> list[str]:
    notes = error.__notes__
    return [f"{note}" for note in notes] if isinstance(notes, list | tuple) else []


def unsendable(what: str, error: BaseException) -> Error:
    return Error(f"{what} cannot be pickled: {text_of(error)}")


def unreadable(what: str, error: BaseException) -> Error:
    return Error(f"{what} cannot be unpickled: {_name_of(error)}: {text_of(error)}")
