"""`Event`, one row of a run's history. `docs/reference/store-format.md` describes each kind's columns."""

from __future__ import annotations

from typing import Final, NamedTuple

MAX_EVENTS = 100_000

START: Final = "start"
"""The first event, with the run's arguments. The function begins at the next."""
TICK: Final = "tick"
"""The clock has moved on, and nothing else has happened."""
MESSAGE: Final = "message"
CANCEL: Final = "cancel"

RESULT: Final = "result"
"""A step has succeeded. A stream's result has no value."""
ERROR: Final = "error"
RETURN: Final = "return"
"""A node has raised `Return`."""
PART: Final = "part"
"""A step that is a stream has given an item."""
YIELD: Final = "yield"
"""An item that the function has yielded is stored."""

BEGUN: Final = "begun"
"""A step is about to be launched. This is only checked: the function does not see it."""
REPLICA: Final = "replica"
"""A node has run on a replica of a pool, to which the run returns after a replay. The function does not see this."""
WAIT: Final = "wait"
"""The function waits for nothing but timers and messages. This too is only checked."""


class Event(NamedTuple):
    number: int
    kind: str
    time: float
    """What the run's clock shows from this event on, in seconds since 1970."""
    step: int | None = None
    name: str | None = None
    """The name of the step or the message. For `WAIT`, a JSON list of the names of the messages that are awaited."""
    digest: str | None = None
    """The digest of the step's arguments."""
    sent: float | None = None
    """When a message or a cancellation was sent. It comes before the timers that were due later than that."""
    value: bytes | None = None


class Message(NamedTuple):
    """A message that is not yet in its run's history. A cancellation is a message with no name."""

    number: int
    sent: float
    name: str | None
    value: bytes | None
