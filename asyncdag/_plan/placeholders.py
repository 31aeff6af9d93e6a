"""Placeholders, and the bindings that `.bind` records while a graph is being built.

A `Binding` describes one `.bind`. A `Placeholder` stands for a binding's result, or for a part of that result. The
`Trace` collects the bindings of the function that `tracer.py` is running.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence, Sized
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar

from .._errors import CompileError
from .._wire.values import Symbolic
from .keys import OpenKey
from .misuses import refuse_uses
from .specs import ActorSpec, MethodSpec
from .templates import Template

T_co = TypeVar("T_co", covariant=True)

MAX_NODES = 100_000

Path: TypeAlias = tuple[tuple[bool, Any], ...]
"""The selections that lead to a part of a value, in order: `(True, name)` for an attribute, and `(False, key)` for an
item. The empty path is the whole value."""


class Target(Protocol):
    """What planning needs to know of the actor or pool that a method is bound on."""

    @property
    def key(self) -> Hashable:
        """The identity of the actor or pool within a plan."""

    @property
    def spec(self) -> ActorSpec: ...

    @property
    def pooled(self) -> bool:
        """Whether the target is a pool, so that each attempt has to choose one of its replicas."""

    @property
    def replicas(self) -> Sized: ...

    @property
    def likeness(self) -> Hashable:
        """A value that is equal for two pools which were created from the same actors."""


@dataclass(eq=False)
class Trace:
    """What has been recorded so far while one plain `def` runs with placeholders."""

    bindings: list[Binding] = field(default_factory=list)
    contexts: list[Context] = field(default_factory=list)
    """A copy of the context variables at each `.bind`, for `VariableSnapshot.check`."""
    reprs: set[str] = field(default_factory=set)
    """The strings that `repr` has returned for this trace's placeholders. No constant may contain one of them."""


TRACE: ContextVar[Trace | None] = ContextVar("asyncdag.trace", default=None)
"""The trace of the function that `compile` is running in this context, if any."""


@dataclass(eq=False)
class GraphInputs:
    """The source of the placeholders for a graph's inputs. Its value is the tuple of an execution's arguments."""

    trace: Trace | None


@dataclass(frozen=True)
class ForeignCallee:
    """A callee that is called from the caller's own loop: a Ray task, or a method of a plain Ray or keyed actor."""

    key: Hashable
    """The identity of the actor. It is `None` for a task, which has no concurrency groups and no order to keep."""
    actor: str
    name: str
    call: Callable[..., Any] | str
    """The function that makes the call, or the method name of an internal node on the caller's loop."""
    streams: bool = False
    label: str = "plain Ray calls"
    """What pictures call the caller's partition."""


@dataclass(eq=False)
class Binding:
    """One `.bind`: the callee, a template for each argument, and the options. Planning turns it into a `Node`."""

    callee: tuple[Target, MethodSpec] | ForeignCallee
    args: tuple[Template, ...]
    kwargs: dict[str, Template]
    after: tuple[Template, ...] = ()
    """The nodes of `after=`, followed by the sources of the key if that is an `OpenKey`."""
    group: str | None = None
    copy: bool = True
    readonly: bool = False
    spread: bool = False
    key: int | OpenKey | None = None
    """The `key=` option: a digest, or an `OpenKey` if the key depends on nodes or inputs."""
    trace: Trace | None = field(default_factory=TRACE.get)
    order: int = field(default_factory=itertools.count().__next__)
    """Increases with each `.bind`. A sequential graph runs each actor's nodes in this order."""
    original_templates: tuple[tuple[Template, ...], dict[str, Template], tuple[Template, ...]] | None = None
    """`args`, `kwargs` and `after` as they were bound, before tracing replaced Ray's nodes with placeholders. A DAG may
    be compiled several times, and each compile starts again from these."""

    @property
    def name(self) -> str:
        if isinstance(self.callee, ForeignCallee):
            return self.callee.name
        return f"{self.callee[0].spec.name}.{self.callee[1].name}"

    @property
    def streams(self) -> bool:
        return self.callee.streams if isinstance(self.callee, ForeignCallee) else self.callee[1].streams

    @property
    def on_mesh(self) -> bool:
        return not isinstance(self.callee, ForeignCallee) and self.callee[0].spec.ranks > 0


def refuse(use: str) -> NoReturn:
    """Raise the error for treating a placeholder as a value. `use` completes "A placeholder cannot be ..."."""
    raise CompileError(
        f"A placeholder cannot be {use}: it has no value while the graph is being built. "
        "Pass it to a method with .bind() and do that work there, or make the graph's function an async def."
    )


class Placeholder(Symbolic, Generic[T_co]):
    """Stands for a method's result, or a graph's input, while the graph is being built.

    `node[key]` and `node.attribute` return a placeholder for a part of the value. The part is selected on the loop that
    produces the value, so only that part is sent. Operators and conversions raise `CompileError`.
    """

    __slots__ = ("__path", "__source")

    __source: Binding | GraphInputs
    __path: Path

    def __init__(self, source: Binding | GraphInputs, path: Path = ()) -> None:
        _set_source(self, source)  # An assignment would run the slower `__setattr__` below.
        _set_path(self, path)

    def __getitem__(self, key: Any) -> Placeholder[Any]:
        if type(key) not in (int, str):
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
        text = f"<placeholder for {source.name if isinstance(source, Binding) else 'an input'}>"
        if source.trace is not None:
            source.trace.reprs.add(text)
        return text

    def __await__(self) -> NoReturn:
        raise CompileError(
            f"{self!r} cannot be awaited, as it was bound outside any execution. "
            "Bind it in an async def that is given to asyncdag.compile, or call the method without .bind."
        )

    def __reduce__(self) -> tuple[object, ...]:
        # Ray's own .bind pickles its arguments to look for nodes. So pickling must succeed, and unpickling raises.
        return refuse, ("copied or pickled",)


_set_source = vars(Placeholder)["_Placeholder__source"].__set__
_set_path = vars(Placeholder)["_Placeholder__path"].__set__


def source_and_path(node: Placeholder[Any]) -> tuple[Binding | GraphInputs, Path]:
    """Return where a placeholder's value comes from, and the path that selects from that value.

    This is not a method, because every public attribute of a placeholder is a selection.
    """
    return node._Placeholder__source, node._Placeholder__path  # type: ignore[return-value]


refuse_uses(Placeholder, lambda _, use: refuse(use))


def record_binding(binding: Binding) -> Placeholder[Any]:
    """Add a binding to the running trace, if there is one, and return the placeholder for its result."""
    if binding.trace is not None:
        check_size(len(binding.trace.bindings) + 1)
        binding.trace.bindings.append(binding)
        binding.trace.contexts.append(copy_context())
    return Placeholder(binding)


def check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise CompileError(f"A graph may have at most {MAX_NODES:,} nodes. Move the loop into a method, or use map().")


def selector(paths: Sequence[Path]) -> Callable[[Any], Any] | None:
    """Return a function that selects these parts of a value, or `None` if the whole value is wanted.

    The function returns a single part as it is, several parts as a tuple, and `None` if there are no paths.
    """
    if not paths:
        return lambda _: None
    if len(paths) > 1:
        return lambda value: tuple([select(path, value) for path in paths])
    (path,) = paths
    if len(path) == 1 and not path[0][0]:
        return operator.itemgetter(path[0][1])
    return functools.partial(select, path) if path else None


def select(path: Path, value: Any) -> Any:
    """Return the part of a value that a path leads to."""
    for is_attribute, key in path:
        value = getattr(value, key) if is_attribute else value[key]
    return value
