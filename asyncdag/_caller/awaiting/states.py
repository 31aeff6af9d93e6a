"""The states of a piece, and what a function is told when it uses a node whose piece is gone."""

import enum

from ..._errors import Error


class State(enum.Enum):
    WAITING = enum.auto()
    """For its sources to be sent."""
    RUNNING = enum.auto()
    STUMBLED = enum.auto()
    """Its attempt has not succeeded, and what follows has yet to be decided."""
    DONE = enum.auto()
    FAILED = enum.auto()


WAITING, RUNNING, STUMBLED, DONE, FAILED = State


def used_too_late(name: str) -> Error:
    return Error(f"The node {name} was dropped before the wait for it began. Keep it until it has been awaited.")


def was_cancelled(name: str, streams: bool) -> Error:
    if streams:
        return Error(f"The stream of {name} was closed when its last reader left. Bind the method again.")
    return Error(
        f"The node {name} was cancelled, as nothing needed it any more. "
        "Bind the method again, or put asyncio.shield around a wait that may be cancelled."
    )
