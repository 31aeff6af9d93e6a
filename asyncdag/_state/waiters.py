"""`GuardWaiters`, which decides the order in which waiting calls have their guards tested. This module does no I/O."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable

from .request import Request


class GuardWaiters:
    """The calls that are waiting for the guards of one remote object, arranged so that few tests are needed."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, OrderedDict[Request, int]] = {}
        """The calls that have the same method and arguments, each with its arrival number.

        If the first call of a group must wait, so must the others.
        """
        self._ranked: list[tuple[int, int, Request]] = []
        """A heap of the calls whose guards have a `rank` function, ordered by rank and then by arrival."""
        self._arrivals = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not (self._groups or self._ranked)

    def add(self, request: Request) -> None:
        assert request.guard is not None
        if request.guard.rank is None:
            self._groups.setdefault(request.waiter_group, OrderedDict())[request] = next(self._arrivals)
        else:
            args, kwargs = request.values
            heapq.heappush(self._ranked, (request.guard.rank(*args, **kwargs), next(self._arrivals), request))

    def discard(self, request: Request) -> None:
        """Remove a call from its group. A ranked call stays in the heap until `retest` finds that it is over."""
        if self._groups and (group := self._groups.get(request.waiter_group)):
            group.pop(request, None)
            if not group:
                del self._groups[request.waiter_group]

    def all(self) -> list[Request]:
        plain = [request for group in self._groups.values() for request in group]
        return [*plain, *(request for _, _, request in self._ranked if not request.over)]

    def retest(self, try_to_run: Callable[[Request], bool]) -> None:
        """Try the calls until all that are left must wait. `try_to_run` returns `False` for a call that must wait.

        A call that runs may make another guard true, so the groups are tried again, oldest call first, until a whole
        pass runs nothing.
        """
        ranked = self._ranked
        while ranked:
            _, _, request = ranked[0]
            if not (request.over or try_to_run(request)):
                break
            heapq.heappop(ranked)
        progress = bool(self._groups)
        while progress:
            progress = False
            firsts = sorted(map(self._first, self._groups))
            while firsts:
                _, request = heapq.heappop(firsts)
                if try_to_run(request):
                    self.discard(request)
                    progress = True
                    if request.waiter_group in self._groups:
                        heapq.heappush(firsts, self._first(request.waiter_group))

    def _first(self, waiter_group: Hashable) -> tuple[int, Request]:
        request, arrival = next(iter(self._groups[waiter_group].items()))
        return arrival, request
