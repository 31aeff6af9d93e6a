"""`Watches`, the tasks of one graph that are waiting for runs to end or to yield."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from .replay import RunEnding
from .tables import RUNNING, WAITING


class Watches:
    """Wakes a waiting task when its run may have changed. All of it happens on the graph's loop.

    A run in this process's memory announces its own changes. For the others, the scheduler's poll reads their progress
    in one query, however many tasks are waiting.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, dict[asyncio.Future[RunEnding | None], int | None]] = {}
        """For each watched run: its watchers, with how many items each has seen, or `None` if items do not matter."""

    def watch(self, id: str, seen: int | None) -> asyncio.Future[RunEnding | None]:
        """Return a future for the run's next change, whose result is the run's ending if that is at hand.

        Pass the future to `unwatch` afterwards.
        """
        future = asyncio.get_running_loop().create_future()
        self.by_id.setdefault(id, {})[future] = seen
        return future

    def unwatch(self, id: str, future: asyncio.Future[RunEnding | None]) -> None:
        del self.by_id[id][future]
        if not self.by_id[id]:
            del self.by_id[id]

    def announce_after(self, write: asyncio.Future[None], id: str, ending: RunEnding) -> None:
        """Announce a run's ending once `write` has stored it."""
        write.add_done_callback(lambda _: self.wake(id, None if write.exception() else ending))

    def announce_item(self, id: str) -> None:
        for future, seen in self.by_id.get(id, {}).items():
            if seen is not None and not future.done():
                future.set_result(None)

    def compare(self, progress: Mapping[str, tuple[str | None, int]]) -> None:
        """Wake those who are behind some runs' stored status, which is `None` if deleted, and number of items."""
        for id, (status, items) in progress.items():
            for future, seen in self.by_id.get(id, {}).items():
                if not future.done() and (status not in (RUNNING, WAITING) or (seen is not None and seen < items)):
                    future.set_result(None)

    def wake(self, id: str, ending: RunEnding | None = None) -> None:
        for future in self.by_id.get(id, ()):
            if not future.done():
                future.set_result(ending)
