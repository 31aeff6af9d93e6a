"""Sending a held value's readers again, when the subgraph that is to make the value moves to another replica.

A reader is sent before its source has finished, and then waits on the loop that will hold the value. If the source
moves, so does the value. A reader that can have done nothing without the value is therefore cancelled and sent again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from ..runner import Runner
from .held_value import HeldValue, Recall
from .states import RUNNING, WAITING, SubgraphState


class _HasRunner(Protocol):
    runner: Runner | None


class Reader(Protocol):
    """What this module needs of a `Subgraph`, which cannot be imported here without a cycle."""

    state: SubgraphState
    held: HeldValue[Any] | None

    @property
    def sender(self) -> _HasRunner: ...

    @property
    def sources(self) -> Mapping[Any, Recall]: ...

    def reset(self) -> None: ...


def early_readers(held: HeldValue[Any]) -> dict[Reader, Runner] | None:
    """Return the readers that have been sent and are waiting for a value that is not made yet, directly or not.

    Return `None` if one of them cannot simply be sent again.
    """
    found: dict[Reader, Runner] = {}
    missing, unvisited = {held}, [held]
    while unvisited:
        reader: Reader
        for reader in unvisited.pop().readers:
            if reader.state is WAITING or reader in found:
                continue
            if reader.state is not RUNNING or reader.sender.runner is None:
                return None
            found[reader] = reader.sender.runner
            if reader.held is not None:
                missing.add(reader.held)
                unvisited.append(reader.held)
    return found if all(_has_done_nothing(*pair, missing) for pair in found.items()) else None


def _has_done_nothing(reader: Reader, runner: Runner, missing: set[HeldValue[Any]]) -> bool:
    """Return whether all of a reader's calls need a `missing` value, and the reader uses up none of its other
    values."""
    recalls = reader.sources.values()
    if any(recall.held.use.streams or not recall.held.use.copy for recall in recalls):
        return False
    blocked = runner.plan.downstream([recall.index for recall in recalls if recall.held in missing])
    return all(node.id in blocked or node.is_internal for node in runner.plan.nodes)


def send_again(readers: Mapping[Reader, Runner]) -> None:
    """Cancel the result of `early_readers`, and have each sent again. Their nodes do not see that as a retry."""
    for reader, runner in reversed(list(readers.items())):
        if runner.history is not None and runner.history.sent and runner.attempt and runner.attempt.may_have_run:
            runner.history.sent -= 1
        reader.reset()
        runner.remove_from_load()
