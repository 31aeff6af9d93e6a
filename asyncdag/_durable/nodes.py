"""The nodes that `.bind` gives a run's function. They behave like those of any function that awaits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator
from typing import Any

from .._engine.dynamic.nodes import refuse_use
from .._errors import BindError, CompileError
from .._plan.misuses import refuse_uses
from .._plan.placeholders import Path, select
from .._store import values
from .._wire.values import Symbolic
from .steps import RunStep, StepTable, describe


class RunNode(Symbolic):
    """Stands for a step's result, or for a part of it."""

    __slots__ = ("_path", "_step", "_steps", "_value")

    _as_a_value = "a node that has not been awaited"

    def __init__(self, steps: StepTable, step: RunStep, path: Path = ()) -> None:
        self._steps, self._step, self._path = steps, step, path
        self._value: list[Any] = []
        """Holds the value once it has been loaded, so that each `await` gives the same object."""

    def __await__(self) -> Generator[Any, None, Any]:
        return fetch(self._steps, [self]).__await__()

    def __aiter__(self) -> AsyncGenerator[Any, None]:
        raise BindError(f"async for takes a streaming node, but {self._step.name} is no stream. Await the node.")

    def __getitem__(self, key: Any) -> RunNode:
        if isinstance(key, RunNode):
            refuse_use(repr(self), "selected from by another node")
        return self._select(False, key)

    def __getattr__(self, name: str) -> RunNode:
        if name.startswith("_"):
            raise AttributeError(f"A node cannot select the private attribute {name!r}.")
        if name == "add_done_callback":
            raise CompileError(f"{self!r} is no future. Give asyncio.wait the task of asyncio.ensure_future(node).")
        return self._select(True, name)

    def _select(self, is_attribute: bool, key: Any) -> RunNode:
        if self._step.parts is not None:
            problem = AttributeError if is_attribute else BindError
            raise problem(f"{self._step.name} is a stream, so it has no {key!r}. Select from each item.")
        return RunNode(self._steps, self._step, (*self._path, (is_attribute, key)))

    def __hash__(self) -> int:
        return self._step.number

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RunNode):
            refuse_use(repr(self), "compared")
        return self is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<node {self._step.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        # Fail on loading, not on pickling: Ray's own `.bind` pickles its arguments in order to look for nodes.
        return refuse_use, (repr(self), "copied or pickled")


refuse_uses(RunNode, lambda node, use: refuse_use(repr(node), use))


class RunStreamNode(RunNode):
    """Stands for the items of a streaming method. Each `async for` reads them from the first."""

    __slots__ = ()

    def __aiter__(self) -> AsyncGenerator[Any, None]:
        return self._value.pop() if self._value else read_parts(self._steps, self._step)

    def __anext__(self) -> Any:
        self._value = self._value or [read_parts(self._steps, self._step)]
        return anext(self._value[0])

    async def aclose(self) -> None:
        """Stop reading. The stream is closed, unless it has other readers."""
        _stop_reading(self._steps, self._step)


async def fetch(steps: StepTable, nodes: list[RunNode]) -> Any:
    """Wait for some nodes and load their values. Return the value of the last."""
    needed = list({node._step: None for node in nodes})
    for node in nodes:
        check_owner(steps, node)
        if node._step.parts is not None:
            raise BindError(
                f"{node._step.name} is a stream, so it cannot be awaited, or be a part of a result. Read it with "
                "async for, give it to another node, or return it alone."
            )
    await steps.wait(needed)
    await steps.check(needed)
    for node in nodes:
        if not node._value:
            assert node._step.value is not None
            whole = await steps.load(values.load, node._step.value, f"The result of {describe(node._step)}")
            node._value.append(select(node._path, whole))
    return nodes[-1]._value[0]


def check_owner(steps: StepTable, node: object) -> None:
    if not isinstance(node, RunNode) or node._steps is not steps:
        raise CompileError(f"{node!r} is no node of this run. Bind it inside the function.")


async def read_parts(steps: StepTable, step: RunStep) -> AsyncGenerator[Any, None]:
    """Yield a stream's items. Leaving early closes the stream, unless it has other readers."""
    assert step.parts is not None
    position = 0
    step.iterators += 1
    try:
        while position < len(step.parts) or step.work is not None:
            step.read = max(step.read, position)
            if position == len(step.parts):
                await steps.wait([step])
            else:
                position += 1
                yield await steps.load(values.load, step.parts[position - 1], f"An item of {describe(step)}")
        if steps.deliver_return(step):
            await asyncio.sleep(0)  # If this is the function's own task, the cancellation is raised here.
        await steps.check([step])
    finally:
        step.iterators -= 1
        steps.deliver_return(step)
        _stop_reading(steps, step)


def _stop_reading(steps: StepTable, step: RunStep) -> None:
    if not (step.waits or step.readers):
        steps.cancel(step)
