"""Placeholders, and the record that tracing a function leaves."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar

from .._codec.values import Symbolic
from .._errors import CompileError
from .._routing.keys import OpenKey
from .misuses import refuse_uses
from .specs import ActorSpec, MethodSpec
from .templates import Template

T_co = TypeVar("T_co", covariant=True)

MAX_NODES = 100_000

Path: TypeAlias = tuple[tuple[bool, Any], ...]
"""Selections from a value, in order: `(True, name)` for an attribute and `(False, key)` for an item."""


class Target(Protocol):
    """An actor or a pool."""

    @property
    def key(self) -> Hashable: ...

    @property
    def spec(self) -> ActorSpec: ...

    @property
    def pooled(self) -> bool: ...

    @property
    def replicas(self) -> Sized: ...

    @property
    def likeness(self) -> Hashable: ...


@dataclass(eq=False)
class Trace:
    bindings: list[Binding] = field(default_factory=list)


TRACE: ContextVar[Trace | None] = ContextVar("asyncdag.trace", default=None)


@dataclass(eq=False)
class Inputs:
    """The source of a graph's inputs."""

    trace: Trace | None


@dataclass(frozen=True)
class Foreign:
    """A method of a plain Ray actor."""

    key: Hashable
    actor: str
    method: str
    call: Callable[..., Any] | str


@dataclass(eq=False)
class Binding:
    """One `.bind`: a method and the templates of its arguments."""

    callee: tuple[Target, MethodSpec] | Foreign
    args: tuple[Template, ...]
    kwargs: dict[str, Template]
    after: tuple[Template, ...] = ()
    group: str | None = None
    copy: bool = True
    readonly: bool = False
    spread: bool = False
    key: int | OpenKey | None = None
    trace: Trace | None = field(default_factory=TRACE.get)
    order: int = field(default_factory=itertools.count().__next__)
    written: tuple[tuple[Template, ...], dict[str, Template], tuple[Template, ...]] | None = None
    """The templates as they were bound. Each compile of a DAG adopts their foreign nodes anew."""

    @property
    def name(self) -> str:
        if isinstance(self.callee, Foreign):
            return f"{self.callee.actor}.{self.callee.method}"
        return f"{self.callee[0].spec.name}.{self.callee[1].name}"

    @property
    def streams(self) -> bool:
        return not isinstance(self.callee, Foreign) and self.callee[1].streams

    @property
    def on_mesh(self) -> bool:
        return not isinstance(self.callee, Foreign) and self.callee[0].spec.ranks > 0


def refuse(use: str) -> NoReturn:
    raise CompileError(
        f"A placeholder cannot be {use}: it has no value while the graph is being built. "
        "Pass it to a method with .bind() and do that work there, or make the graph's function an async def."
    )


class Placeholder(Symbolic, Generic[T_co]):
    """Stands for a method's result, or a graph's input, while the graph is being built.

    `node[key]` and `node.attribute` select a part of the value, where it is produced.
    """

    __slots__ = ("__path", "__source")

    def __init__(self, source: Binding | Inputs, path: Path = ()) -> None:
        self.__source = source
        self.__path = path

    def __getitem__(self, key: Any) -> Placeholder[Any]:
        keys = key if isinstance(key, tuple) else (key,)
        parts = [part for k in keys for part in ((k.start, k.stop, k.step) if isinstance(k, slice) else (k,))]
        if any(isinstance(part, Placeholder) for part in parts):
            refuse("used as a key")
        return Placeholder(self.__source, (*self.__path, (False, key)))

    def __getattr__(self, name: str) -> Placeholder[Any]:
        if name.startswith("_"):
            raise AttributeError(f"A placeholder cannot select the private attribute {name!r}.")
        return Placeholder(self.__source, (*self.__path, (True, name)))

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            refuse("assigned to")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        source = self.__source
        return f"<placeholder for {source.name if isinstance(source, Binding) else 'an input'}>"

    def __await__(self) -> NoReturn:
        raise CompileError(
            f"{self!r} cannot be awaited, as it was bound outside any execution. "
            "Bind it in an async def that is given to asyncdag.compile, or call the method without .bind."
        )

    def __reduce__(self) -> tuple[object, ...]:
        # Ray's own .bind pickles its arguments to look for nodes, so only loading may fail.
        return refuse, ("copied or pickled",)


def origin(node: Placeholder[Any]) -> tuple[Binding | Inputs, Path]:
    return node._Placeholder__source, node._Placeholder__path  # type: ignore[return-value]


refuse_uses(Placeholder, lambda _, use: refuse(use))


def record(binding: Binding) -> Placeholder[Any]:
    """Note a binding in the trace that is running, if one is, and return its placeholder."""
    if binding.trace is not None:
        check_size(len(binding.trace.bindings) + 1)
        binding.trace.bindings.append(binding)
    return Placeholder(binding)


def check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise CompileError(f"A graph may have at most {MAX_NODES:,} nodes. Move the loop into a method, or use map().")


def selector(paths: Sequence[Path]) -> Callable[[Any], Any] | None:
    """Return a function that takes these parts of a value, as a tuple if there are several. `None` takes it whole."""
    if not paths:
        return lambda _: None
    if len(paths) > 1:
        return lambda value: tuple([select(path, value) for path in paths])
    (path,) = paths
    if len(path) == 1 and not path[0][0]:
        return operator.itemgetter(path[0][1])
    return functools.partial(select, path) if path else None


def select(path: Path, value: Any) -> Any:
    for is_attribute, key in path:
        value = getattr(value, key) if is_attribute else value[key]
    return value
