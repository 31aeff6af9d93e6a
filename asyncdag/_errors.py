"""The exceptions that users see."""

from typing import Any


class Error(Exception):
    """The base of asyncdag's errors. Raised itself when a value or an exception cannot be carried."""


class CompileError(Error, ValueError):
    """The graph cannot be built as it was described."""


class ActorDiedError(Error):
    """An actor that the call or execution needs has died, was stopped, or could not start."""


class LinkLostError(Error):
    """The link to a live actor broke or went silent. What it carried may or may not have run."""


class GraphClosedError(Error):
    """The graph was closed before the execution ended."""


class OverloadedError(Error):
    """The execution was refused, as `max_in_flight` were in flight and `max_waiting` waiting. Nothing of it ran."""


class BrokenStateError(Error):
    """A barrier can never open, because an execution of its scope failed or was cancelled."""


class RecoveryFailed(Error):
    """A remote object could not be rebuilt, or a retried call to it differs from the recorded one."""


class Return(BaseException):
    """Raise it in a node to end the execution, successfully, with `value` as the result.

    It is no `Exception`, so that an `except Exception` on the way does not swallow it.
    """

    def __init__(self, value: Any = None) -> None:
        super().__init__(value)
        self.value = value


class BindError(CompileError, TypeError):
    """A node's arguments do not fit its method."""


class ScopeClosedError(Error, KeyError):
    """The scope has ended, and its names with it."""

    __str__ = Exception.__str__  # KeyError would show the message's repr


class RemoteTraceback(Exception):
    """The text of a traceback from an actor, shown as the cause of the exception that it belongs to."""
