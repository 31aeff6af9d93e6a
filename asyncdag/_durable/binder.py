"""`RunBinder`, which turns what a run's function starts into steps."""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from .._engine.dynamic.foreign_nodes import ForeignNodes
from .._engine.stream import Stream
from .._errors import CompileError
from .._plan.captures import Captures
from .._plan.digests import digest
from .._plan.foreign import is_node
from .._plan.keys import OpenKey
from .._plan.node_search import PLAIN, Builder, NodeSearch
from .._plan.shapes import MethodUse
from .._wire.failures import text_of
from .._wire.payloads import own
from .._wire.values import Symbolic, encode
from .mailbox import Mailbox
from .nodes import RunNode, RunStreamNode, check_owner, fetch, read_parts
from .steps import Ref, RunStep, StepTable, Work


class RunBinder:
    """The `Binder` and the `Recorder` of one run's function."""

    def __init__(self, steps: StepTable, mailbox: Mailbox, captures: Captures) -> None:
        self._captures = captures
        self.mailbox = mailbox
        self._steps = steps
        self._adopted: ForeignNodes | None = None

    def bind(self, use: MethodUse, args: tuple[Any, ...], kwargs: dict[str, Any], after: tuple[object, ...]) -> RunNode:
        earlier = [self._ref_of(node)[0] for node in after]
        step = self._add(use.name, use, args, kwargs, use.streams)
        self._steps.depend(step, earlier, after=True)
        return (RunStreamNode if use.streams else RunNode)(self._steps, step)

    def set_key(self, node: RunNode, key: int | OpenKey | None) -> None:
        step = node._step
        if isinstance(key, OpenKey):
            key = OpenKey(key.skeleton, [self._ref_of(source) for source in key.sources])
            self._steps.depend(step, [source for source, _ in key.sources])
        step.work = step.work and step.work._replace(key=key)
        # A key that holds nodes is known by those nodes.
        self._steps.sign(step, key if not isinstance(key, OpenKey) else _places(key.sources))

    def adopt(self, foreign: object) -> Any:
        self._adopted = self._adopted or ForeignNodes()
        return self._adopted.adopt(self, foreign)

    def owns(self, scope: object) -> bool:
        return False

    def is_within(self, admission: object) -> bool:
        return False

    def as_parent(self) -> None:
        """The function starts nothing on the engine itself, so it is the parent of nothing."""

    def call(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool
    ) -> Any:
        if streams:
            return Stream(self._stream(name, function, args, kwargs), name)
        return self._call(name, function, args, kwargs)

    async def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return await RunNode(self._steps, self._add(name, function, args, kwargs, False))

    async def _stream(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        step = self._add(name, function, args, kwargs, True)
        try:
            yield None  # `Stream` takes this to mean that the work has started.
            async with contextlib.aclosing(read_parts(self._steps, step)) as items:
                async for item in items:
                    yield item
        finally:
            self._steps.cancel(step)

    async def resolve(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        nodes: list[RunNode] = []

        def collect(found: object) -> Builder | None:
            if not is_node(found):
                return None
            if not isinstance(found, Symbolic):
                adopted = self.adopt(found)
                return NodeSearch(collect).builder(adopted) or (lambda: adopted)
            check_owner(self._steps, found)
            assert isinstance(found, RunNode)
            nodes.append(found)
            return lambda: found._value[0]

        build = NodeSearch(collect).builder(value)
        if nodes:
            await fetch(self._steps, nodes)
        return value if build is None else build()

    def _add(self, name: str, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool) -> RunStep:
        """Add a step, with a copy of its arguments as they are now."""
        found: list[object] = []
        try:
            arguments = own(encode((args, kwargs), False, found))
            constants = digest((args, kwargs), self._captures.of)
        except Exception as error:
            raise CompileError(f"A constant in the arguments of {name} cannot be pickled: {text_of(error)}") from error
        gaps = [self._ref_of(node) for node in found]
        fingerprint = digest((constants, _places(gaps))) if gaps else constants
        repeated = _repeated_streams((args, kwargs)) if any(source.parts is not None for source, _ in gaps) else ()
        work = Work(callee, arguments, gaps, contextvars.copy_context(), repeated=repeated)
        step = self._steps.add(name, fingerprint, work, streams)
        self._steps.depend(step, [source for source, _ in gaps])
        if step.is_call:
            if (key := getattr(callee, "_key", None)) is not None:  # A direct call's routing key.
                self._steps.sign(step, key)
            if captured := self._captures.of(callee):
                self._steps.sign(step, captured)
        return step

    def _ref_of(self, found: object) -> Ref:
        node: Any = found if isinstance(found, Symbolic) else self.adopt(found)
        check_owner(self._steps, node)
        return node._step, node._path


def _repeated_streams(arguments: object) -> list[RunStep]:
    counts = Counter[RunStep]()

    def count(found: object) -> None:
        if type(found) is RunStreamNode:
            counts[found._step] += 1

    NodeSearch(count).builder(arguments, any_exist=lambda: False)
    return [step for step, times in counts.items() if times > 1]


def _places(refs: Sequence[Ref]) -> list[tuple[int, object]]:
    return [(source.number, path) for source, path in refs]
