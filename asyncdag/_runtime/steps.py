"""`Parent`, which derives ids for nested work, so that a step id is the same at every attempt.

A node's step id is its execution's identity plus the node's number in that execution. If a node starts an execution,
that execution's identity is a hash of the node's step id, the target, and how many executions the node has started on
that target before. So the ids of nested work are stable too, at any depth.

A batch has no stable id, since its items meet by chance. It has a random nonce instead, and a `BatchItem` for each item
that may be retried.
"""

from __future__ import annotations

import hashlib
import itertools
import secrets
from collections.abc import Hashable, Iterable, Iterator

from .._wire.contexts import IN_A_BATCH, Ancestry, BatchItem, KeyHolder

DURABLE = "-run"
"""Marks the ids of a durable run's steps, and of all the work that is nested in them."""


class Parent:
    """One run of a node, a batch or an awaiting function, as the source of ids for the work that it starts.

    Any thread may use it.
    """

    __slots__ = ("_counts", "batch_items", "checked_scopes", "id", "key_holders", "retriers", "run")

    def __init__(self, ancestry: Ancestry, step: str | None = None) -> None:
        """A node passes its id as `step`. An awaiting function passes none, and takes its execution's identity."""
        self.id = ancestry.identity if step is None else step
        self.retriers = ancestry.retriers
        """The enclosing executions that have retries, and so may run this work again."""
        self.batch_items = ancestry.batch_items
        """The retryable items of the batches that this work is nested in."""
        self.run, self.key_holders = ancestry.run, ancestry.key_holders
        self.checked_scopes: tuple[Hashable, ...] = ()
        """The scopes whose state actors have accepted this work's batch items, and so need not check them again."""
        self._counts: dict[Hashable, Iterator[int]] = {}

    @classmethod
    def of_batch(cls, items: Iterable[Parent]) -> Parent | None:
        """Return the parent for a batch, given the parents of its items, or `None` if no item can be repeated."""
        nonce = secrets.token_hex(16)
        batch_items: dict[BatchItem, None] = {}
        key_holders: dict[KeyHolder, None] = {}
        run = ""
        for item in items:
            key_holders.update(dict.fromkeys(item.key_holders))
            run = IN_A_BATCH if item.run else run
            batch_items.update(dict.fromkeys(item.batch_items))
            if item.retriers:
                batch_items[BatchItem(nonce, item.id, item.retriers)] = None
        return cls(Ancestry(nonce, (), tuple(batch_items), run, tuple(key_holders))) if batch_items or run else None

    @property
    def may_be_repeated(self) -> bool:
        """Whether a retry of some enclosing execution may do this work again."""
        return bool(self.retriers or self.batch_items)

    @property
    def names_by_work(self) -> bool:
        """Whether ids must also depend on a call's target and arguments, so that no race can swap two of them."""
        return DURABLE in self.id

    def _count(self, target: Hashable) -> int:
        """Count a use of `target`, and return how many times this run had used it before."""
        return next(self._counts.get(target) or self._counts.setdefault(target, itertools.count()))

    def name_call(self, target: tuple[Hashable, ...]) -> Hashable:
        """Return the idempotency key of the next call to a remote object."""
        return self.id, *target, self._count(target)

    def name_child(self, target: str) -> str:
        """Return the stable id of the next thing that this run starts on `target`."""
        mark = DURABLE if DURABLE in self.id else ""
        if mark:  # A run may be resumed with other actors, so leave out the alias, which is the last word but one.
            *words, last = target.split(" ")
            target = " ".join([*words[:-1], last])
        name = f"{self.id}/{self._count(target)}/{target}"
        return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest() + mark

    def start_child(self, target: str) -> Ancestry:
        """Return what the next execution that this run starts on `target` inherits."""
        return Ancestry(self.name_child(target), self.retriers, self.batch_items, self.run, self.key_holders)
