"""`SelfCall`, which represents a batch item that the actor's own code submitted by calling the method on `self`."""

from __future__ import annotations

from .._runtime.context import Activity, CallInfo, describe_call
from .._runtime.resources import LoopResources
from .._runtime.steps import Parent
from .._wire.contexts import Ancestry


class SelfCall(Activity):
    """Takes the place of an item's `Call`. It has no slot and no task, because the calling task awaits the result."""

    __slots__ = ("_is_repeat", "_name", "_parent")

    def __init__(self, resources: LoopResources, name: str, ancestry: Ancestry | None) -> None:
        """`ancestry` is given if a retry may make the same call again, and is otherwise `None`."""
        self.resources, self.limiter = resources, resources.limiter
        self.cancelled = self.entitled = self.holds_slot = False
        self.task, self.propagated, self.waits, self.waiting = None, (), 0, ""
        self._name = name
        self._parent = None if ancestry is None else Parent(ancestry)
        self._is_repeat = ancestry is not None and ancestry.is_repeat

    def info(self) -> CallInfo:
        step = None if self._parent is None else self._parent.id
        return describe_call(self.resources.actor, self.resources.group, self._name, step=step)

    def as_parent(self) -> Parent | None:
        return self._parent

    def may_be_repeated(self) -> bool:
        return self._parent is not None

    def is_repeat(self) -> bool:
        return self._is_repeat
