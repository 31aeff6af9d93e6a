"""`Answers`, which deletes the stored answers that no repeat of a call can ask for any more.

The answer of a call inside a durable run goes when that run has ended. The store refuses such a call afterwards.

Any other answer goes when all the call's retriers have ended after a single attempt, which the host learns by asking
their processes. If one was retried, an earlier attempt may be held up somewhere and repeat the call late, and if a
process does not answer, it may only be paused. Such an answer is kept for a week, and then *lapses*: the store notes
the outermost retrier, and for a year refuses any call within it that has no answer.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

from .._engine.roll_calls import Fate, call_roll
from .._store.committer import Committer
from .._wire.addresses import LoopAddress
from .._wire.contexts import Retrier
from . import tables
from .tables import Repeat
from .tenure import Tenure

LAPSE_SECONDS = 7 * 86400
_MAX_ROUTES = 1024
_MAX_HOST = 2**31 - 1
_ANSWERS_PER_SKIP, _MAX_SKIPS = 20, 600
"""After a pass that has deleted nothing, a host skips one review for each so many answers, up to the limit."""


class Answers:
    """Reviews each answer that this host writes once, soon afterwards, and its stored ones page by page.

    The last host also reviews the answers of the hosts that a resize has removed.
    """

    def __init__(self, name: str, host: int, tenure: Tenure) -> None:
        self._name, self.host, self._tenure = name, host, tenure
        self._new: dict[str, Repeat] = {}
        self._routes: OrderedDict[str, bytes] = OrderedDict()
        """For each of the latest processes: a loop that it has a link to. Addresses hold secrets, so none is stored."""
        self._reviewed_to = ""
        """The last call of the latest page."""
        self._skips = 0
        self._unreleased: int | None = 0
        """How many answers the present pass has read, or `None` once it has deleted any."""

    def note(self, repeat: Repeat, retriers: Iterable[Retrier]) -> None:
        """Record an answer that has just been stored."""
        self._new[repeat.call] = repeat
        for retrier in retriers:
            self._routes[retrier.owner] = retrier.via
        while len(self._routes) > _MAX_ROUTES:
            self._routes.popitem(last=False)

    async def review_new(self, committer: Committer) -> None:
        new, now = list(self._new.values()), time.time()
        await self._review(committer, [(repeat, now) for repeat in new])
        for repeat in new:
            self._new.pop(repeat.call, None)

    async def review_stored(self, committer: Committer) -> None:
        """Review the next page, and further ones for as long as they have answers to delete."""
        if self._skips:
            self._skips -= 1
            return
        hosts = self.host, self.host if self.host + 1 < self._tenure.layout.hosts else _MAX_HOST
        while True:
            page = await committer.read(tables.answers_after, (self._name, self._reviewed_to, *hosts))
            self._reviewed_to = page[-1][0].call if len(page) == tables.PAGE else ""
            has_released = await self._review(committer, page)
            self._unreleased = None if has_released or self._unreleased is None else self._unreleased + len(page)
            if not self._reviewed_to:
                self._skips, self._unreleased = min((self._unreleased or 0) // _ANSWERS_PER_SKIP, _MAX_SKIPS), 0
            if not (has_released and self._reviewed_to):
                return

    async def _review(self, committer: Committer, answers: list[tuple[Repeat, float]]) -> bool:
        """Delete those of some answers that can go, and return whether there were any."""
        runs = {repeat.run for repeat, _ in answers if repeat.run}
        ended_runs = await committer.read(tables.ended_runs, runs) if runs else runs
        fates = await self._fates({retrier for repeat, _ in answers if not repeat.run for retrier in repeat.retriers})
        released, lapses, cutoff = [], set[tuple[str, int]](), time.time() - LAPSE_SECONDS
        for (_, call, run, retriers, *_), written in answers:
            found = {fates.get(retrier) for retrier in retriers}
            if run in ended_runs if run else found == {Fate.ENDED}:
                released.append(call)
            elif not run and written < cutoff and Fate.OPEN not in found:
                released.append(call)
                lapses.add(retriers[0])
        if released:
            await committer.write(tables.release, (self._name, released, lapses))
        return bool(released)

    async def _fates(self, retriers: set[tuple[str, int]]) -> dict[tuple[str, int], int]:
        """Return the fate of each of these retriers whose process answers."""
        by_process: defaultdict[str, list[int]] = defaultdict(list)
        for process, execution in retriers:
            by_process[process].append(execution)
        fates: dict[tuple[str, int], int] = {}

        async def ask(process: str, executions: list[int]) -> None:
            roll = await call_roll(process, executions, LoopAddress(self._routes.get(process, b"")))
            fates.update(((process, execution), fate) for execution, fate in zip(executions, roll, strict=False))

        await asyncio.gather(*(ask(*asked) for asked in by_process.items()))
        return fates
