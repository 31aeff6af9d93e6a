"""Protects the inputs of a `map` from an iterator that changes them while their executions are in flight.

A generator may refill and yield the same buffer again and again, and `map` reads ahead of its executions. A fixed graph
just pickles each input early. A function that awaits needs more, because it runs in this process and may change its
input:

- Data is copied, and the function gets the copy. When the function ends, its changes are written back to the originals,
  unless the iterator has refilled them.
- Other objects are shared, and watched. An execution fails if the iterator yields one of them again with other
  attributes.

`contents.kind_of` says which values are data.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ..._errors import Error
from ..._plan.node_search import PLAIN
from ..contents import (
    Kind,
    children,
    identity_key,
    kind_of,
    read_contents,
    same_contents,
    same_item,
    shallow_copy,
    write_contents,
)

# `_SOURCES` are the built-in iterators that run no user code. `_WRAPPERS` run only the iterators that they wrap.
_SAMPLES: list[Any] = [[], range(0), {}, {}.values(), {}.items(), deque(), OrderedDict()]
_SOURCES: set[type] = {itertools.count, itertools.repeat, type(iter(())), type(iter(set[int]())), type(iter(""))}
_SOURCES |= {type(iterator) for sample in _SAMPLES for iterator in (iter(sample), reversed(sample))}
_WRAPPERS = {enumerate, zip, itertools.islice, itertools.cycle, itertools.pairwise, itertools.zip_longest}
_ABSENT = object()


def runs_user_code(iterator: object) -> bool:
    """Return whether taking an item from an iterator might run code that changes an earlier item."""
    cls = type(iterator)
    if cls is reversed:
        return any(type(sequence) not in (tuple, str, bytes) for sequence in gc.get_referents(iterator))
    if cls not in _WRAPPERS:
        return cls not in _SOURCES
    parts = [part for found in gc.get_referents(iterator) for part in (found if type(found) is tuple else [found])]
    return any(runs_user_code(part) for part in parts if isinstance(part, Iterator))


class _Version:
    """A snapshot of one object as the iterator yielded it. Executions that were given the same contents share one."""

    def __init__(self, original: Any, kind: Kind) -> None:
        self.original, self.kind = original, kind
        self.users = 0
        """How many executions in flight were given this version."""
        self.written = self.reused = False
        """Whether an execution has written changes back, and whether the iterator has yielded it with new contents."""
        self.take_snapshot()

    def take_snapshot(self) -> None:
        """Record the object's contents. For a watched object, which is not copied, record all that it reaches too."""
        self.contents = read_contents(self.original, self.kind)
        self._inner: dict[int, tuple[Any, Kind, Any]] = {}
        waiting = [*children(self.contents)] if self.kind == "object" else []
        while waiting:
            value = waiting.pop()
            if id(value) not in self._inner and (kind := kind_of(value)) != "shared":
                with contextlib.suppress(Exception):  # Some contents cannot be read, like a sparse tensor's.
                    self._inner[id(value)] = value, kind, (contents := read_contents(value, kind))
                    waiting += children(contents)

    def is_current(self) -> bool:
        """Return whether the original still has the contents of the snapshot."""
        parts = [(self.original, self.kind, self.contents), *self._inner.values()]
        return all(same_contents(read_contents(value, kind), contents) for value, kind, contents in parts)


class InputTracker:
    """Tracks the objects in one `map`'s inputs while their executions are in flight."""

    def __init__(self) -> None:
        self._versions: weakref.WeakValueDictionary[object, _Version] = weakref.WeakValueDictionary()
        self._watched: list[_Version] = []
        """The watched objects in the latest input."""

    def before_next(self) -> None:
        """Snapshot the watched objects again, so that the executions' changes are not blamed on the iterator."""
        if self._watched:
            self._watched = [version for version in self._watched if version.users]
            for version in self._watched:
                version.take_snapshot()

    def isolate(self, value: Any) -> IsolatedInput:
        isolated = IsolatedInput(value, self._version)
        self._watched = isolated.watched
        return isolated

    def _version(self, value: Any, kind: Kind) -> _Version:
        """Return the version of an object that the iterator has just yielded, noting whether the object was reused."""
        key = identity_key(value, kind)
        old = self._versions.get(key)
        if old is not None and not old.written and (old.users or old in self._watched):
            if old.is_current():
                return old
            old.reused = True
            if kind == "object":
                return old  # The new execution fails too, as an earlier one may have ended with a wrong value.
        new = self._versions[key] = _Version(value, kind)
        return new


class IsolatedInput:
    """One input of a `map`. Its `value`, which the function gets, has copies in place of the input's data."""

    def __init__(self, value: Any, version_of: Callable[[Any, Kind], _Version]) -> None:
        self.watched: list[_Version] = []
        self._copied_data: list[tuple[_Version, Any, Any]] = []
        """For each object that was copied: its version, its copy, and the copy's initial contents."""
        self._copies: dict[int, Any] = {}
        """By the id of the original."""
        self._originals: dict[int, Any] = {}
        """By the id of the copy."""
        self._version_of = version_of
        self.value = self._copy(value)
        self._versions = [*self.watched, *[version for version, _, _ in self._copied_data]]
        for version in self._versions:
            version.users += 1

    def _copy(self, value: Any) -> Any:
        if (kind := kind_of(value)) == "shared":
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind == "object":
            self.watched.append(self._version_of(value, kind))
            return self._pair(value, value)
        if kind == "tuple":
            return self._pair(value, _convert_tuple(value, self._copy))
        copy = self._pair(value, shallow_copy(value, kind))
        if copy is not value:
            version = self._version_of(value, kind)
            contents = _convert(version.contents, self._copy)
            if contents is not version.contents:
                write_contents(copy, kind, contents)
            self._copied_data.append((version, copy, contents))
        return copy

    def _pair(self, original: Any, copy: Any) -> Any:
        """Record that `copy` stands for `original`, and return the copy to use."""
        copy = self._copies.setdefault(id(original), copy)  # A tuple in a reference cycle may have a copy already.
        self._originals[id(copy)] = original
        return copy

    def _restore(self, value: Any) -> Any:
        """Return the original of a copy. In a container that the function made, put originals in place of copies."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        kind = kind_of(value)
        if kind == "tuple":
            return _convert_tuple(value, self._restore)
        if kind in ("dict", "list", "record"):
            self._originals[id(value)] = value
            contents = read_contents(value, kind)
            if (restored := _convert(contents, self._restore)) is not contents:
                write_contents(value, kind, restored)
        return value

    async def run(self, execute: Callable[[], Awaitable[Any]]) -> Any:
        """Await the execution, and write its changes back however it ends. Raise `Error` if they cannot be trusted."""
        try:
            result = await execute()
        except BaseException as error:
            if (fault := self._finish()) and isinstance(error, Exception):
                raise Error(fault) from error
            raise
        if fault := self._finish():
            raise Error(fault)
        return result

    def _finish(self) -> str | None:
        """Write the changes back, or return why the execution must fail."""
        for version in self._versions:
            version.users -= 1
        changed = [
            (version, copy)
            for version, copy, first in self._copied_data
            if not same_contents(read_contents(copy, version.kind), first)
        ]
        for version in self.watched:
            if version.reused:
                return (
                    f"The iterator of a map yielded the same {type(version.original).__name__} again with other "
                    "attributes, while an execution still had it. Yield a new object each time, use a dataclass or a "
                    "dict, or keep the object outside the input."
                )
        for version, _ in changed:
            if version.written:
                return (
                    f"Two executions of a map changed the same {type(version.original).__name__}, and each had its "
                    "own copy, because the inputs come from an iterator. Pass a list of inputs, or keep the shared "
                    "object outside the input."
                )
        for version, copy in changed:
            if not version.reused:
                self._write_back(version, copy)
        return None

    def _write_back(self, version: _Version, copy: Any) -> None:
        """Write the function's changes to the original, unless the iterator has begun to refill it.

        If the original is a dict or a record that has changed meanwhile but lost no key, both sets of changes are
        merged, and the original's win.
        """
        original, kind, before = version.original, version.kind, version.contents
        contents = _convert(read_contents(copy, kind), self._restore) if kind in ("dict", "list", "record") else copy
        if not version.is_current():
            if type(before) is not dict or not before.keys() <= (now := read_contents(original, kind)).keys():
                return  # The iterator has begun to refill the original.
            contents |= {key: item for key, item in now.items() if not same_item(item, before.get(key, _ABSENT))}
        write_contents(original, kind, contents)
        version.written = True


def _convert(contents: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each child in a snapshot. Return `contents` itself if every child stays the same."""
    if PLAIN.issuperset(map(type, children(contents))):
        return contents
    items = [convert(item) for item in children(contents)]
    converted = dict(zip(contents, items, strict=True)) if type(contents) is dict else items
    return contents if same_contents(converted, contents) else converted


def _convert_tuple(value: Any, convert: Callable[[Any], Any]) -> Any:
    items = list(value)
    converted = _convert(items, convert)
    return value if converted is items else getattr(type(value), "_make", tuple)(converted)
