"""`KeptReplicas`, which keeps a run to one replica of each pool, even when the run has left memory in between."""

from __future__ import annotations

import json
from typing import Any

from .._engine.replicas import Pins
from .._plan.shapes import MethodUse
from .history_writer import HistoryWriter
from .steps import RunStep


class KeptReplicas:
    """One run's pins, and their record in its history."""

    def __init__(self, history_writer: HistoryWriter, stored: dict[tuple[Any, int | None], str]) -> None:
        """`stored` has an actor's id for each pool and routing key. The replay fills it from the history."""
        self._pins: Pins | None = None
        """Made when the run first uses a pool."""
        self._history_writer, self._stored = history_writer, stored

    async def pins_for(self, use: MethodUse, key: int | None) -> Pins:
        """Return the pins for a node on a pool. The replica that the history names is pinned, if it is still alive."""
        pool, pins = use.target, self._pins or Pins(with_actors=False)
        self._pins = pins
        if (actor := self._stored.get((pool, key))) is not None and pins.of(pool, key) is None:
            await pool.catch_up()
            for member in pool.members:
                if member.endpoint.key == actor:
                    await member.endpoint.check_alive()
                    await member.endpoint.started()
                    pins.restore(pool, key, member)
        return pins

    def release(self) -> None:
        if self._pins is not None:
            self._pins.release()

    def note(self, step: RunStep, use: MethodUse, key: int | None) -> None:
        """Once a node has run, add its replica to the history, unless that names it already."""
        replica = None if self._pins is None else self._pins.of(use.target, key)
        if replica is not None and self._stored.get((use.target, key)) != (actor := replica.endpoint.ref.id):
            self._stored[use.target, key] = actor
            self._history_writer.note_replica(step, json.dumps([actor, key]).encode())
