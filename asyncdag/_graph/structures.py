"""Finding the nodes in what an awaiting function returns, and building the same again with their values."""

from __future__ import annotations

import copy
import dataclasses
import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, TypeAlias

from .._codec.values import Symbolic
from .._errors import CompileError
from .capturing import MAX_DEPTH

Builder: TypeAlias = Callable[[], Any]

PLAIN = frozenset([type(None), bool, int, float, str, bytes])
_COLLECTIONS = frozenset([list, tuple, set, frozenset, deque])
_MAPPINGS = frozenset([dict, OrderedDict, defaultdict])


class Search:
    """One look through a value. Its builders do not refer to the nodes, so those can be dropped."""

    def __init__(self, meet: Callable[[object], Builder | None]) -> None:
        """`meet` returns what will give an object's value, if that is a node."""
        self._meet = meet
        self._seen: dict[int, Builder | None] = {}
        self._met_again: set[int] = set()
        self._too_deep: list[object] = []

    def builder(self, value: object) -> Builder | None:
        """Return `None` if there is no node in it."""
        found = self._look(value, 0)
        while self._too_deep:
            if self._look(self._too_deep.pop(), 0):
                raise CompileError(f"A node is nested more than {MAX_DEPTH} levels deep. Flatten what holds it.")
        return found

    def _look(self, value: Any, depth: int) -> Builder | None:
        if (key := id(value)) in self._seen:
            self._met_again.add(key)
            return self._seen[key]
        if node := self._meet(value):
            return node
        items = _items(value)
        if PLAIN.issuperset(map(type, items)):
            return None
        if depth == MAX_DEPTH:
            self._too_deep.append(value)
            return None
        self._seen[key] = None
        builders = [None if type(item) in PLAIN else self._look(item, depth + 1) for item in items]
        if not any(builders):
            return None
        if key in self._met_again:
            raise CompileError(f"A {type(value).__name__} holds both a node and itself. Await the node first.")
        make = _maker(value)
        parts = [(build, None if build else item) for build, item in zip(builders, items, strict=True)]
        built: list[Any] = []

        def found() -> Any:
            if not built:  # what was one object stays one
                built.append(make([build() if build else item for build, item in parts]))
            return built[0]

        self._seen[key] = found
        return found


def _items(value: Any) -> Collection[Any]:
    kind = type(value)
    if kind in _COLLECTIONS or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return value  # type: ignore[no-any-return]
    if kind in _MAPPINGS:
        return [*value, *value.values()]
    if dataclasses.is_dataclass(kind):
        return [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
    _check_not_hiding(value)
    return ()


def _check_not_hiding(value: Any) -> None:
    """Look one level into an object that could not be built again. To go further could mean the whole heap."""
    kind = type(value)
    if callable(value) or issubclass(kind, ModuleType):
        return
    inside = gc.get_referents(value)
    if kind.__dictoffset__:
        inside += vars(value).values()
    if any(issubclass(inner, Symbolic) for inner in set(map(type, inside))):
        raise CompileError(
            f"A node is hidden inside a {kind.__name__}. Nodes are found in lists, tuples, sets, dicts and "
            "dataclasses: put it in one of those, or await it first."
        )


def _maker(value: Any) -> Callable[[list[Any]], Any]:
    """Return a function from items, in the order of `_items`, to a value like this one."""
    kind = type(value)
    if kind in _MAPPINGS:
        empty, count = copy.copy(value), len(value)
        empty.clear()
        return lambda items: empty | dict(zip(items[:count], items[count:], strict=True))
    if kind is deque:
        length = value.maxlen
        return lambda items: deque(items, length)
    if not dataclasses.is_dataclass(kind):
        return getattr(kind, "_make", kind)
    names = [field.name for field in dataclasses.fields(kind)]
    blank = _with_fields(value, names, [None] * len(names))
    return lambda items: _with_fields(blank, names, items)


def _with_fields(instance: object, names: list[str], values: list[Any]) -> object:
    instance = copy.copy(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)  # it may be frozen
    return instance
