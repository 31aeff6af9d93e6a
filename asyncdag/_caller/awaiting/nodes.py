"""Nodes, as an awaiting function has them."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any, NoReturn, TypeVar

from ..._codec.values import Symbolic, SymbolicValue
from ..._errors import BindError, CompileError
from ..._graph.foreign import ForeignGraphs
from ..._graph.misuses import refuse_uses
from ..._graph.placeholders import Placeholder
from ..._graph.shapes import BINDER, freeze
from ..._graph.structures import PLAIN, Builder, Search
from ..._parts import parts
from .stretches import Ref
from .waits import Items, fetch

T = TypeVar("T")


class Node(Symbolic):
    """Stands for a method's result. `await` brings the value, and `.bind` sends it straight to another method.

    `node[key]` and `node.attribute` select a part of the value, where it is produced.
    """

    __slots__ = ("_ref",)

    _as_a_value = "a node that has not been awaited"
    _ref: Ref

    def __await__(self) -> Generator[Any, None, Any]:
        # The wait does not refer to this object. So by its first step, it knows whether the function still does.
        return fetch((self._ref,)).__await__()

    def __aiter__(self) -> Items:
        raise BindError(
            f"async for takes a streaming node, but {self._ref[0].use.name} is no async generator. "
            "Await the node, and use a plain for."
        )

    def __getitem__(self, key: Any) -> Node:
        try:
            return _Selection(self, freeze(key))
        except SymbolicValue:
            _refuse(self, "selected from by another node")

    def __getattr__(self, name: str) -> Node:
        if name.startswith("_"):
            raise AttributeError(f"A node cannot select the private attribute {name!r}.")
        if name == "add_done_callback":
            raise CompileError(
                f"{self!r} is no future. Give asyncio.wait the task that asyncio.ensure_future(node) makes."
            )
        return _Selection(self, (True, name))

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node):
            _refuse(self, "compared")
        return self is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<node {self._ref[0].use.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        # Ray's own .bind pickles its arguments to look for nodes, so only loading may fail.
        return _refuse, (repr(self), "copied or pickled")


def _refuse(node: Node | str, use: str) -> NoReturn:
    raise CompileError(
        f"{node if isinstance(node, str) else repr(node)} cannot be {use}, as it only stands for a value. "
        "Await it first, or pass it to a method with .bind()."
    )


refuse_uses(Node, _refuse)


class _Selection(Node):
    __slots__ = ("_whole",)

    def __init__(self, whole: Node, part: tuple[bool | None, Any]) -> None:
        step, path, _ = whole._ref
        self._whole = whole
        """While a part can be used, the value has to be held."""
        self._ref = step, (*path, part), []


class WholeNode(Node):
    __slots__ = ()

    def __del__(self) -> None:
        step = self._ref[0]
        step.usable = False
        if (piece := step.piece) is not None:
            piece.usable = False
            step.owner.touch_from_anywhere(piece)


class StreamNode(WholeNode):
    """Stands for the items of an async generator."""

    __slots__ = ("_items",)

    _items: Items | None
    """The iterator that `anext` reads."""

    def __aiter__(self) -> Items:
        items, self._items = self._items, None
        return items.__aiter__() if items else Items(self._ref)

    def __anext__(self) -> Any:
        self._items = self._items or Items(self._ref)
        return self._items.__anext__()

    async def aclose(self) -> None:
        """Read no more. The stream is closed, unless it has other readers."""
        self._items = self._items or Items(self._ref)
        await self._items.aclose()

    def __await__(self) -> NoReturn:
        raise _not_a_value(self, "be awaited")

    def __getitem__(self, key: Any) -> NoReturn:
        raise _not_a_value(self, "be selected from")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self._ref[0].use.name} is a stream, so it has no {name!r}. Select from each item.")


NODES = frozenset([_Selection, WholeNode, StreamNode])


def _not_a_value(stream: StreamNode, use: str) -> CompileError:
    return BindError(
        f"{stream._ref[0].use.name} is a stream, so it cannot {use}. Read it with async for, give it to another node, "
        "or return it alone and use graph.stream(...)."
    )


async def resolve(value: T) -> T:
    """Return a node's value. Of anything else, return a copy in which the nodes at any depth have given way to theirs.

    Cancelling it cancels those nodes, unless another wait or reader needs them.
    """
    if type(value) in PLAIN:
        return value
    if type(value) is WholeNode:
        ref = value._ref  # type: ignore[attr-defined]
        del value
        return await fetch((ref,))  # type: ignore[no-any-return]
    refs: dict[int, Ref] = {}
    build = Search(functools.partial(_meet, refs)).builder(value)
    if build is None:
        return value
    del value  # so that a node which only it refers to need not be held
    if refs:
        await fetch(list(refs.values()))
    return build()  # type: ignore[no-any-return]


def _meet(refs: dict[int, Ref], found: object) -> Builder | None:
    """If this is a node, add it to `refs`, and return what will give its value."""
    if isinstance(found, Node):
        if type(found) is StreamNode:
            raise _not_a_value(found, "be resolved, or be a part of a result")
        cell = found._ref[2]
        refs[id(cell)] = found._ref
        return lambda: cell[0]
    if isinstance(found, Placeholder):
        found.__await__()
    if (binder := BINDER.get()) is None or not parts[ForeignGraphs].is_foreign(found):
        return None
    adopted = binder.adopt(found)
    return Search(functools.partial(_meet, refs)).builder(adopted) or (lambda: adopted)
