"""`deadlocked`, which finds the calls that are on a cycle of waits that cannot end. This module does no I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def deadlocked(needs_all: Mapping[T, Collection[T]], needs_one: Mapping[T, Collection[T]]) -> set[T]:
    """Return the waiters that can never go on, except for those that are only queued outside the cycle.

    A waiter in `needs_all`, such as a call that has made other calls, goes on when all that it waits for have. One in
    `needs_one`, such as a full loop that waits for the holders of its slots, goes on when any of them has. Whatever is
    in neither mapping is assumed to go on by itself.
    """
    edges = {waiter: set(needed) for waiter, needed in [*needs_all.items(), *needs_one.items()] if needed}
    stuck = _left_after_peeling(edges, needs_one)
    # Peel again with the edges reversed. A waiter that no stuck waiter needs is a victim, and not part of the cycle.
    waiters: dict[T, set[T]] = defaultdict(set)
    for waiter in stuck:
        for needed in edges[waiter] & stuck:
            waiters[needed].add(waiter)
    return _left_after_peeling(waiters, ())


def _left_after_peeling(edges: Mapping[T, set[T]], needs_one: Collection[T]) -> set[T]:
    """Repeatedly remove the waiters that can go on, starting from those that wait for nothing. Return the rest."""
    missing = {waiter: 1 if waiter in needs_one else len(needed) for waiter, needed in edges.items()}
    waiters: dict[T, list[T]] = defaultdict(list)
    for waiter, all_needed in edges.items():
        for needed in all_needed:
            waiters[needed].append(waiter)
    free = [needed for needed in waiters if needed not in edges]
    while free:
        for waiter in waiters[free.pop()]:
            missing[waiter] -= 1
            if missing[waiter] == 0:
                free.append(waiter)
    return {waiter for waiter, count in missing.items() if count > 0}
