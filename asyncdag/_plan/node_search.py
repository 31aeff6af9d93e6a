"""`NodeSearch`, which finds the nodes inside a value, and later rebuilds the value with their results in place.

It serves `resolve`, and the value that an awaiting function returns. Builtin containers, named tuples and dataclasses
can be rebuilt. A node inside any other object is an error.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from .._errors import CompileError
from .referents import holds_a_node
from .template_builder import MAX_DEPTH

Builder: TypeAlias = Callable[[], Any]
"""Returns a value once the nodes in it have their results."""

PLAIN = frozenset([type(None), bool, int, float, str, bytes])
"""Immutable types whose instances contain no other objects."""
_COLLECTIONS = frozenset([list, tuple, set, frozenset, deque])
_MAPPINGS = frozenset([dict, OrderedDict, defaultdict])


class NodeSearch:
    """One search through a value.

    The builders that it returns do not refer to the nodes, so the nodes can be dropped while their results are awaited.
    """

    def __init__(self, builder_for_node: Callable[[object], Builder | None]) -> None:
        """`builder_for_node` returns the builder of a node's result, or `None` for an object that is not a node."""
        self._builder_for_node = builder_for_node
        self._seen: dict[int, Builder | None] = {}
        """The builder of each container visited, by `id`. `None` during the visit, and if no node is inside."""
        self._revisited: set[int] = set()
        """The ids of the containers that were reached more than once. This detects a container inside itself."""
        self._too_deep: list[object] = []
        """The containers at `MAX_DEPTH`. They are searched afterwards, which bounds the recursion."""
        self._fields: dict[type, dict[str, None] | None] = {}
        """The field names of each dataclass that has been met, and `None` for each other class."""
        self._opaque: list[object] = []
        """The objects that cannot be rebuilt, and so must not contain a node."""
        self._extras: list[tuple[object, object]] = []
        """Pairs of a dataclass instance and an attribute value that is not a field, and so must not contain a node."""

    def builder(self, value: object, any_exist: Callable[[], bool] = lambda: True) -> Builder | None:
        """Return a function that rebuilds the value with its nodes' results, or `None` if the value contains no node.

        `any_exist` returns whether the running function may still have any node. If not, the costly check for nodes
        hidden in opaque objects is skipped.
        """
        found = self._visit(value, 0)
        while self._too_deep:
            if self._visit(self._too_deep.pop(), 0):
                raise CompileError(f"A node is nested more than {MAX_DEPTH} levels deep. Flatten what holds it.")
        if (self._opaque or self._extras) and any_exist():
            self._check_not_hiding()
        return found

    def _visit(self, value: Any, depth: int) -> Builder | None:
        if (key := id(value)) in self._seen:
            self._revisited.add(key)
            return self._seen[key]
        if node := self._builder_for_node(value):
            return node
        items = self._items(value)
        if PLAIN.issuperset(map(type, items)):
            return None
        if depth == MAX_DEPTH:
            self._too_deep.append(value)
            return None
        self._seen[key] = None
        builders = [None if type(item) in PLAIN else self._visit(item, depth + 1) for item in items]
        if not any(builders):
            return None
        if key in self._revisited:
            raise CompileError(f"A {type(value).__name__} holds both a node and itself. Await the node first.")
        make = _maker(value)
        parts = [(build, None if build else item) for build, item in zip(builders, items, strict=True)]
        built: list[Any] = []

        def found() -> Any:
            if not built:  # Build once, so that a container that appears in several places stays one object.
                built.append(make([build() if build else item for build, item in parts]))
            return built[0]

        self._seen[key] = found
        return found

    def _items(self, value: Any) -> Collection[Any]:
        """Return the items from which `_maker` rebuilds a value. Note anything else in `_opaque` or `_extras`."""
        kind = type(value)
        if kind in _COLLECTIONS or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return value  # type: ignore[no-any-return]
        if kind in _MAPPINGS:
            return [*value, *value.values()]
        if kind not in self._fields:
            is_record = dataclasses.is_dataclass(kind)
            self._fields[kind] = dict.fromkeys(f.name for f in dataclasses.fields(kind)) if is_record else None
        if (fields := self._fields[kind]) is None:
            self._opaque.append(value)
            return ()
        if kind.__dictoffset__ and not (attributes := vars(value)).keys() <= fields.keys():
            self._extras += [(value, item) for name, item in attributes.items() if name not in fields]
        return [getattr(value, name, None) for name in fields]

    def _check_not_hiding(self) -> None:
        """Raise `CompileError` if a node is inside something that cannot be rebuilt."""
        if not holds_a_node([*self._opaque, *[item for _, item in self._extras]] if self._extras else self._opaque):
            return
        suspects = [*zip(self._opaque, self._opaque, strict=True), *self._extras]
        holder = next((holder for holder, item in suspects if holds_a_node([item])), suspects[0][0])
        raise CompileError(
            f"A node is hidden inside a {type(holder).__name__}. Nodes are found in lists, tuples, sets, dicts and "
            "the fields of dataclasses: put it in one of those, or await it first."
        )


def _maker(value: Any) -> Callable[[list[Any]], Any]:
    """Return a function that builds a value like this one from new items, given in the order of `_items`."""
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
        object.__setattr__(instance, name, value)  # The dataclass may be frozen.
    return instance
