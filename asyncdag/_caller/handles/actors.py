"""The `Actor` base class, and starting actors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Self, TypeVar

from ..._codec.failures import unsendable
from ..._codec.values import capture
from ..._graph.callables import signature_of
from ..._graph.specs import describe_class
from ..._interfaces import ActorConfig, ActorRef
from ..._parts import parts
from ..._transport import settings
from ..deployments.endpoints import Endpoints
from .handles import Handle, handle_for
from .stopping import current_inventory

A = TypeVar("A")
P = ParamSpec("P")

_DEFAULT_LIMIT = 1000
_MAX_GROUP_NAME = 64


def check_count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return value


def _limits(options: Mapping[str, Any]) -> dict[str | None, int]:
    if options.get("max_pending_calls", -1) != -1:
        raise ValueError("max_pending_calls would refuse asyncdag's own calls. Use compile(max_in_flight=...).")
    groups = options.get("concurrency_groups") or {}
    if not isinstance(groups, Mapping):
        raise TypeError(f"concurrency_groups must map names to limits, as in {{'compute': 1}}, not {groups!r}.")
    limits: dict[str | None, int] = {
        None: check_count("max_concurrency", options.get("max_concurrency", _DEFAULT_LIMIT))
    }
    for name, limit in groups.items():
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_GROUP_NAME:
            raise ValueError(f"A concurrency group's name must be 1 to {_MAX_GROUP_NAME} characters, not {name!r}.")
        limits[name] = check_count(f"The limit of concurrency group {name!r}", limit)
    return limits


class Launcher(Generic[P, A]):
    """An actor class with options."""

    def __init__(self, cls: Callable[P, A], options: Mapping[str, Any]) -> None:
        self._cls: Any = cls
        self._options = options
        self._limits = _limits(options)

    def options(self, **options: Any) -> Launcher[P, A]:
        """Return the class with these options on top of its own."""
        return Launcher(self._cls, {**self._options, **options})

    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Start an actor, and return its handle without waiting for it."""
        config, options = self._prepare(args, kwargs)
        return handle_of_new(current_inventory().backend.spawn(config, options), options)  # type: ignore[return-value]

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ActorConfig, dict[str, Any]]:
        """Return what makes the actor, and the backend's options."""
        cls = self._cls
        try:
            signature_of(cls, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}.__init__: {error}") from None
        options = {k: v for k, v in self._options.items() if k not in ("concurrency_groups", "max_concurrency")}
        spec = describe_class(cls, self._limits, restarts=bool(options.get("max_restarts")))
        current_inventory()
        try:
            recipe = capture((cls, args, kwargs))
        except Exception as error:
            raise unsendable(f"The class {cls.__name__}, or an argument of its __init__,", error) from error
        return ActorConfig(spec, recipe, settings.exported(), handle_for), options


def handle_of_new(ref: ActorRef, options: Mapping[str, Any]) -> Handle:
    endpoint = parts[Endpoints].of(ref)
    if not ref.is_weak and options.get("lifetime") != "detached":
        current_inventory().adopt(endpoint)
    return Handle(endpoint, made=not ref.is_weak)


def _launcher(cls: Callable[P, A]) -> Launcher[P, A]:
    return Launcher(cls, cls.__asyncdag_options__)  # type: ignore[attr-defined]


class Actor:
    """Derive from this to make an actor class. Class keywords are its options, and subclasses inherit them.

    `Model.remote(...)` starts an actor and gives its handle; `Model.options(...).remote(...)` does so with other
    options; `Model(...)` is a plain object.
    """

    __asyncdag_options__: ClassVar[Mapping[str, Any]] = {}
    __asyncdag_keywords__: ClassVar[Mapping[str, Any]] = {}

    # Typing `cls` as a callable is what tells type checkers the parameters of `__init__`.
    @classmethod
    def remote(cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Start an actor, and return its handle without waiting for it."""
        return _launcher(cls).remote(*args, **kwargs)

    @classmethod
    def options(cls: Callable[P, A], /, **options: Any) -> Launcher[P, A]:
        """Return the class with these options on top of its own."""
        return _launcher(cls).options(**options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        for name in ("remote", "options"):
            if inspect.getattr_static(cls, name) is not vars(Actor)[name]:
                raise TypeError(f"{cls.__name__} defines {name!r}, which asyncdag.Actor reserves. Rename it.")
        if inspect.isasyncgenfunction(cls.lifespan) or inspect.iscoroutinefunction(cls.lifespan):
            raise TypeError(f"{cls.__name__}.lifespan must be decorated with @contextlib.asynccontextmanager.")
        merged: dict[str, Any] = {}
        for base in reversed(cls.__mro__[1:]):
            merged.update(vars(base).get("__asyncdag_keywords__", {}))
        # `dataclass(slots=True)` makes the class again, from its namespace and without its keywords.
        cls.__asyncdag_keywords__ = {**vars(cls).get("__asyncdag_keywords__", {}), **options}
        cls.__asyncdag_options__ = {**merged, **cls.__asyncdag_keywords__}
        _limits(cls.__asyncdag_options__)

    def lifespan(self, group: str | None) -> AbstractAsyncContextManager[object]:
        """Override this, with `@asynccontextmanager`. It is entered on each loop before that loop's first call."""
        return contextlib.nullcontext()

    if TYPE_CHECKING:  # a handle has its class's type

        async def __aenter__(self) -> Self: ...

        async def __aexit__(self, *exc_info: object) -> None: ...
