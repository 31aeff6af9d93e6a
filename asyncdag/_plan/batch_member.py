"""The descriptor that replaces each batch method in its class, so that `self.method(item)` takes one item.

A batch method is written to take lists, but its callers pass one item each, on `self` just as on a handle.

`@batch` only marks a function, which other decorators may then wrap. So `wrap_batch_methods` installs the descriptor
afterwards, around whatever the class ends up with. `Class.method` still gives the function as it was written.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .bytecode import inner_codes
from .callables import LibraryWrapper, is_method, layers
from .specs import BATCH_MARK, MethodSpec, describe_method, mark_of

_CALL = "__asyncdag_call_batch__"
"""The name of the method of `Actor` that submits one item to a batch method."""


class BatchMember(LibraryWrapper):
    """The descriptor of a batch method. It forwards attribute lookups to the method, for `inspect` and `mock`."""

    __slots__ = ("_spec", "name")

    def __init__(self, name: str, written: Any) -> None:
        self.name = name
        self.__wrapped__ = written
        self._spec: MethodSpec | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return BatchMember, (self.name, self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method as written. A decorator that took the descriptor from the class's namespace needs this."""
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """On an actor, return a callable that takes one item. Elsewhere, return the method as it was written."""
        kind = type(instance)
        if not hasattr(kind, _CALL) or self._is_passed_lists(kind, sys._getframe(1).f_code):
            return self.on_lists(instance, owner)
        return BoundBatch(self, instance)

    def on_lists(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """Return the method as it was written, which takes lists, bound to an instance."""
        bind = getattr(type(written := self.__wrapped__), "__get__", None)
        function: Callable[..., Any] = written if bind is None else bind(written, instance, owner or type(instance))
        return function

    def spec(self, kind: type) -> MethodSpec:
        self._spec = self._spec or describe_method(kind, self.name, self.__wrapped__)
        return self._spec

    def overrides(self, kind: type) -> Iterator[object]:
        """Yield the members that override this method in a class. If there are any, only `super()` can reach it."""
        for base in kind.__mro__:
            if (member := vars(base).get(self.name)) is self:
                return
            if member is not None:
                yield member

    def _is_passed_lists(self, kind: type, caller: CodeType) -> bool:
        """Return whether the caller is a batch method that overrides this one, and so passes on a whole batch."""
        for override in self.overrides(kind):
            chain = layers(override)
            for function in chain if mark_of(chain, BATCH_MARK) else ():
                if type(function) is FunctionType and caller in (function.__code__, *inner_codes(function.__code__)):
                    return True
        return False


class BoundBatch:
    """The value of `self.method` for a batch method. It takes one item, and otherwise resembles a bound method."""

    __slots__ = ("instance", "member")

    def __init__(self, member: BatchMember, instance: object) -> None:
        self.member = member
        self.instance = instance

    def __repr__(self) -> str:
        return f"<batch method {type(self.instance).__name__}.{self.member.name}>"

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(self.member, name)
        raise AttributeError(f"A batch method has no attribute {name!r}.")

    def __eq__(self, other: object) -> bool:
        return type(other) is BoundBatch and other.member is self.member and other.instance is self.instance

    def __hash__(self) -> int:
        return hash((id(self.member), id(self.instance)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.instance, _CALL)(self.member, args, kwargs)


def on_lists(instance: object, name: str) -> Any:
    """Return the callable that runs a whole batch. It is looked up for each batch, as the method may be patched."""
    found = getattr(instance, name)
    return found.member.on_lists(found.instance) if type(found) is BoundBatch else found


def wrap_batch_methods(kind: type) -> None:
    """Put a `BatchMember` around each batch method of a class and of its bases, unless the method already has one."""
    for base in kind.__mro__[:-1]:
        for name, member in list(vars(base).items()):
            if type(member) is not BatchMember and is_method(member) and mark_of(layers(member), BATCH_MARK):
                setattr(base, name, BatchMember(name, member))


def batch_members(kind: type) -> list[BatchMember]:
    """Return the descriptors of all the batch methods of a class and of its bases, including overridden ones."""
    return [member for base in kind.__mro__ for member in vars(base).values() if type(member) is BatchMember]
