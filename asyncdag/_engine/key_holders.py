"""Names, in an execution's ancestry, the calls of keyed actors that may be waiting for that execution.

Such a call holds its key, so `_keyed/cycles.py` follows these names to find cycles of waits.
"""

from __future__ import annotations

from .._runtime.context import KEYED_ACTOR, KEYED_STREAMS
from .._transport import service
from .._wire.contexts import Ancestry


def mark_starting_task(ancestry: Ancestry) -> Ancestry:
    """If a keyed actor's code is starting an execution, record in the ancestry which of the call's tasks does so."""
    return keyed.mark(ancestry) if ancestry.key_holders and (keyed := KEYED_ACTOR.get()) is not None else ancestry


def add_open_streams(ancestry: Ancestry | None, execution: int) -> Ancestry | None:
    """Add the streams of keyed actors that the running task has open, as they hold keys while their readers wait."""
    KEYED_STREAMS.set(streams := tuple([stream for stream in KEYED_STREAMS.get() if not stream.has_ended]))
    if not (holders := tuple(filter(None, [stream.mark(execution) for stream in streams]))):
        return ancestry
    ancestry = ancestry or Ancestry(f"{service.PROCESS}-{execution}")
    return ancestry._replace(key_holders=ancestry.key_holders + holders)
