"""The public `Snapshot`, and `calls_of`, which narrows a snapshot to some of its actors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from .._observe.diagrams import one_line
from .outline import beneath, outline
from .records import ActorRecord, CallRecord


@dataclass(frozen=True, repr=False)
class Snapshot:
    """What `snapshot` returns: the actors of a cluster, and their calls in flight. It is a frozen record.

    Printing it shows what `asyncdag calls` does. That text is for people, and may change.

    Example:
        ```python
        import asyncdag


        class Worker(asyncdag.Actor):
            async def work(self):
                return "finished"


        worker = Worker.remote()
        await worker.work()
        print([(actor.class_name, actor.state) for actor in (await asyncdag.snapshot()).actors])
        ```

        ```text
        [('Worker', 'running')]
        ```
    """

    actors: tuple[ActorRecord, ...]
    """Every actor that has not died for good, in the order of their classes' names."""
    calls: tuple[CallRecord, ...]
    """Every call in flight, oldest first."""

    def __repr__(self) -> str:
        return "\n".join(map(one_line, outline(self.actors, self.calls)))


def calls_of(snapshot: Snapshot, actors: Collection[ActorRecord]) -> Snapshot:
    """Keep only the calls on some actors and those that they wait for, and the actors that any of these are on."""
    by_id, ids = {call.id: call for call in snapshot.calls}, {actor.id for actor in actors}
    kept, pending = set[str](), [call.id for call in snapshot.calls if call.actor in ids]
    while pending:
        if (id := pending.pop()) not in kept:
            kept.add(id)
            pending += beneath(by_id[id])
    ids.update(by_id[id].actor for id in kept)
    return Snapshot(
        tuple([actor for actor in snapshot.actors if actor.id in ids]),
        tuple([call for call in snapshot.calls if call.id in kept]),
    )
