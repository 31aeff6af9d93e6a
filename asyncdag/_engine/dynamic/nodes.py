"""The `Node` objects that `.bind` gives an awaiting function, and `resolve`, which turns them into values.

Only the user's code refers to a node, and the library keeps its `Ref`. So the node's finaliser tells the library when
the function can no longer use the value. That is why the code here drops its own references to nodes before it waits.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NoReturn, TypeVar

from ..._errors import BindError, CompileError
from ..._parts import parts
from ..._plan.foreign import ForeignGraphs
from ..._plan.misuses import refuse_uses
from ..._plan.node_search import PLAIN, Builder, NodeSearch
from ..._plan.placeholders import Placeholder
from ..._plan.shapes import BINDER, freeze
from ..._wire.values import Symbolic, SymbolicValue
from ..recorder import RECORDER
from .step import Ref
from .waits import StreamIterator, fetch

T = TypeVar("T")


class Node(Symbolic):
    """Stands for the result of a method that was bound in a graph whose function awaits.

    `await node` brings the value to the function, and gives the same object each time. Passing the node to `.bind`
    sends the value straight to that method instead. `node[key]` and `node.attribute` select a part of the value where
    it is produced, so that only that part travels.

    Cancelling a wait cancels the node, unless another wait or reader needs it.
    """

    __slots__ = ("_ref",)

    _as_a_value = "a node that has not been awaited"
    _ref: Ref

    def __await__(self) -> Generator[Any, None, Any]:
        # The coroutine does not refer to this object. So by the time it starts, the finaliser has run if the function
        # has dropped the node, and the value need not be held.
        return fetch((self._ref,)).__await__()

    def __aiter__(self) -> StreamIterator:
        raise BindError(
            f"async for takes a streaming node, but {self._ref[0].use.name} is no stream. "
            "Await the node, and use a plain for."
        )

    def __getitem__(self, key: Any) -> Node:
        try:
            return _Selection(self, freeze(key))
        except SymbolicValue:
            refuse_use(self, "selected from by another node")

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
            refuse_use(self, "compared")
        return self is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<node {self._ref[0].use.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        # Fail on loading, not on pickling: Ray's own `.bind` pickles its arguments in order to look for nodes.
        return refuse_use, (repr(self), "copied or pickled")


def refuse_use(node: Node | str, use: str) -> NoReturn:
    raise CompileError(
        f"{node if isinstance(node, str) else repr(node)} cannot be {use}, as it only stands for a value. "
        "Await it first, or pass it to a method with .bind()."
    )


refuse_uses(Node, refuse_use)


class _Selection(Node):
    """A part of another node's value: `node[key]` or `node.attribute`."""

    __slots__ = ("_whole",)

    def __init__(self, whole: Node, part: tuple[bool | None, Any]) -> None:
        step, path, _ = whole._ref
        self._whole = whole
        """Keeps the whole node alive, since its value has to be held for as long as a part can be used."""
        self._ref = step, (*path, part), []


class WholeNode(Node):
    """The node that `.bind` returns. Its finaliser tells the scheduler that the function can no longer use it."""

    __slots__ = ()

    def __del__(self) -> None:
        step = self._ref[0]
        step.usable = False
        if (subgraph := step.subgraph) is not None:
            if subgraph.held is not None:
                subgraph.held.usable = False
            step.scheduler.enqueue_threadsafe(subgraph)


class StreamNode(WholeNode):
    """Stands for the items of a streaming method. Read it with `async for`, or pass it to another method."""

    __slots__ = ("_items",)

    _items: StreamIterator | None
    """The iterator that `anext(node)` reads, until an `async for` takes it over."""

    def __aiter__(self) -> StreamIterator:
        items, self._items = self._items, None
        return items.__aiter__() if items else StreamIterator(self._ref)

    def __anext__(self) -> Any:
        self._items = self._items or StreamIterator(self._ref)
        return self._items.__anext__()

    async def aclose(self) -> None:
        """Stop reading. The stream is closed, unless it has other readers."""
        self._items = self._items or StreamIterator(self._ref)
        await self._items.aclose()

    def __await__(self) -> NoReturn:
        raise _not_a_value(self, "be awaited")

    def __getitem__(self, key: Any) -> NoReturn:
        raise _not_a_value(self, "be selected from")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self._ref[0].use.name} is a stream, so it has no {name!r}. Select from each item.")


NODES = frozenset([_Selection, WholeNode, StreamNode])
"""The concrete classes of node, for a test that is quicker than `isinstance`."""


def _not_a_value(stream: StreamNode, use: str) -> CompileError:
    return BindError(
        f"{stream._ref[0].use.name} is a stream, so it cannot {use}. Read it with async for, give it to another node, "
        "or return it alone and use graph.stream(...)."
    )


async def resolve(value: T) -> T:
    """Wait for a node, or for all the nodes inside a value, and return the value with their results filled in.

    Use it in a graph whose function is an `async def` or an async generator. For a single node it does the same as
    `await node`, but it is a coroutine, so type checkers accept it.

    Cancelling it cancels the nodes, unless another wait or reader needs them.

    Args:
        value: A node, or a value with nodes at any depth of its lists, tuples, sets, dicts and dataclasses.

    Returns:
        The node's result, or a copy of `value` in which each node is replaced by its result. A value that contains no
        nodes is returned as it is.

    Raises:
        CompileError: A node is a stream, is inside any other kind of object, or does not belong to the running
            execution.
        Error: A node has been cancelled.
        Exception: Whatever one of the nodes, or a node that it needs, has raised.

    Example:
        ```python
        import asyncdag


        class Calculator(asyncdag.Actor):
            async def square(self, number):
                return number * number


        calculator = Calculator.remote()


        async def largest_square(numbers):
            squares = await asyncdag.resolve({number: calculator.square.bind(number) for number in numbers})
            return max(squares.values())


        async with asyncdag.compile(largest_square) as graph:
            print(await graph.execute([2, -5, 3]))
        ```

        ```text
        25
        ```
    """
    if (recorder := RECORDER.get()) is not None:
        return await recorder.resolve(value)  # type: ignore[no-any-return]
    values = [value]
    del value  # Drop this reference, so that a node which nothing else refers to need not be held.
    return await pop_and_resolve(values)  # type: ignore[no-any-return]


async def pop_and_resolve(values: list[Any], until: Callable[[], Awaitable[None]] | None = None) -> Any:
    """Remove the only value from a list, and resolve it. `until` is passed on to `fetch`.

    The value comes in a list so that the caller's frame does not keep its nodes alive during the wait.
    """
    value = values.pop()
    if type(value) in PLAIN:
        return value
    if type(value) is WholeNode:
        ref = value._ref
        del value
        return await fetch((ref,), until)
    refs: dict[int, Ref] = {}
    build = NodeSearch(functools.partial(_collect_node, refs)).builder(value, _may_have_nodes)
    if build is None:
        return value
    del value
    if refs:
        await fetch(list(refs.values()), until)
    return build()


def _may_have_nodes() -> bool:
    """Return whether the running function may still have a node. If not, `NodeSearch` skips its costliest check."""
    binder: Any = BINDER.get()
    if binder is None or binder.scheduler.over or binder.bind_buffer.steps:
        return True
    return any(subgraph.held is not None and subgraph.held.usable for subgraph in binder.scheduler.subgraphs)


def _collect_node(refs: dict[int, Ref], found: object) -> Builder | None:
    """If `found` is a node, add its ref to `refs`, and return a function that gives its value once it is fetched."""
    if isinstance(found, Node):
        if type(found) is StreamNode:
            raise _not_a_value(found, "be resolved, or be a part of a result")
        cell = found._ref[2]
        refs[id(cell)] = found._ref
        return lambda: cell[0]
    if isinstance(found, Placeholder):
        # A placeholder belongs to the tracing of a fixed graph, and awaiting it raises the error that says so.
        found.__await__()
    if (binder := BINDER.get()) is None or not parts[ForeignGraphs].is_foreign(found):
        return None
    adopted = binder.adopt(found)
    return NodeSearch(functools.partial(_collect_node, refs)).builder(adopted) or (lambda: adopted)
