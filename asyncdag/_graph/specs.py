"""What a caller knows of an actor's class, without having the class."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from .._errors import CompileError
from .callables import declared, is_method, layers, signature_of

RESERVED = ("remote", "options", "lifespan")
GROUP_MARK = "__asyncdag_group__"
READONLY_MARK = "__asyncdag_readonly__"
BATCH_MARK = "__asyncdag_batch__"

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANYTHING = tuple(inspect.signature(lambda *args, **kwargs: None).parameters.values())
_SOME_ITEMS = (inspect.Parameter("item", inspect.Parameter.POSITIONAL_ONLY), *_ANYTHING)


class Batching(NamedTuple):
    max_size: int
    max_wait: float


@dataclass(frozen=True)
class MethodSpec:
    name: str
    signature: inspect.Signature
    group: str | None
    streams: bool
    batching: Batching | None
    readonly: bool
    counts: range = field(compare=False)
    """The numbers of positional arguments that fit, which spares most calls a `Signature.bind`."""
    refusal: str = ""
    """Why it cannot be called at all, in which case it has no `counts`."""

    def check(self, actor: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if self.refusal:
            raise TypeError(f"{actor}.{self.name} {self.refusal}")
        if kwargs or len(args) not in self.counts:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                names = ", ".join(self.signature.parameters)
                raise TypeError(f"{actor}.{self.name}({names}): {error}") from None


@dataclass(frozen=True)
class ActorSpec:
    name: str
    methods: Mapping[str, MethodSpec]
    limits: Mapping[str | None, int]
    """How many calls may run at once on each loop. `None` is the default loop."""
    restarts: bool
    ranks: int = 0
    """How many it has, if it is a mesh."""

    def check_group(self, method: str, group: str | None) -> None:
        if group in self.limits:
            return
        if self.ranks:
            raise CompileError(
                f"{self.name}.{method} is to run in concurrency group {group!r}, but a mesh takes one call at a time "
                "and has no groups. Set the group on the other nodes alone."
            )
        names = [repr(name) for name in self.limits if name is not None]
        has = f"only {' and '.join(names)}" if names else "no groups"
        raise CompileError(
            f"{self.name}.{method} is to run in concurrency group {group!r}, but {self.name} has {has}. "
            f"Declare it: class {self.name}(asyncdag.Actor, concurrency_groups={{{group!r}: 1}})."
        )


def positional_counts(signature: inspect.Signature) -> range:
    parameters = signature.parameters.values()
    if any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in parameters):
        return range(0)
    positional = [p for p in parameters if p.kind in _POSITIONAL]
    most = sys.maxsize - 1 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    return range(sum(p.default is p.empty for p in positional), most + 1)


def describe_class(cls: type, limits: Mapping[str | None, int], restarts: bool) -> ActorSpec:
    methods = {}
    for name in dir(cls):
        if not name.startswith("_") and name not in RESERVED and is_method(member := inspect.getattr_static(cls, name)):
            methods[name] = _describe_method(cls, name, layers(member))
    spec = ActorSpec(cls.__name__, methods, limits, restarts)
    for method in methods.values():
        spec.check_group(method.name, method.group)
    return spec


def _describe_method(cls: type, name: str, chain: list[object]) -> MethodSpec:
    # A plain wrapper hands on the result of what it wraps, so the outermost `async def` decides.
    asynchronous = (layer for layer in chain if type(layer) is FunctionType and layer.__code__.co_flags & _ASYNC)
    streams = inspect.isasyncgenfunction(next(asynchronous, None))
    batching: Batching | None = _mark(chain, BATCH_MARK)
    # Only the outermost layer says what a call may pass: a decorator can add parameters, or supply them.
    parameters = _parameters(chain[0], follow_wrapped=False)
    if batching:
        parameters = _parameters(chain[0], follow_wrapped=True)
        if _is_decorated(chain) and not (len(parameters) == 1 and parameters[0].kind in _POSITIONAL):
            parameters = _SOME_ITEMS
        elif not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(
                f"{cls.__name__}.{name} is a batch method, so it must take one list for each of its named parameters."
            )
    # Defaults stay behind: they could name what another process cannot import.
    signature = inspect.Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    group, readonly = _mark(chain, GROUP_MARK), _mark(chain, READONLY_MARK) is True
    return MethodSpec(name, signature, group, streams, batching, readonly, positional_counts(signature))


def _is_decorated(chain: list[object]) -> bool:
    return any(type(layer) not in (classmethod, staticmethod) for layer in chain[:-1])


def batch_signature(cls: type, name: str) -> inspect.Signature | None:
    """Return what a batch method's items are bound to, defaults and all. `None` says to pass them on as they come."""
    chain = layers(inspect.getattr_static(cls, name))
    parameters = _parameters(chain[0], follow_wrapped=True)
    takes_one = len(parameters) == 1 and parameters[0].kind in _POSITIONAL
    return inspect.Signature(parameters) if takes_one or not _is_decorated(chain) else None


def _mark(chain: list[object], name: str) -> Any:
    return next((mark for layer in chain if (mark := declared(layer, name)) is not None), None)


def _parameters(member: Any, follow_wrapped: bool) -> Sequence[inspect.Parameter]:
    """Return what a method takes on an instance. Only a function is sure to say how it binds, and what it accepts."""
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    if follow_wrapped:
        function = inspect.unwrap(function)
    if type(function) is not FunctionType:
        return _ANYTHING
    parameters = list(signature_of(function, follow_wrapped=False).parameters.values())
    takes_self = type(member) is not staticmethod and parameters and parameters[0].kind in _POSITIONAL
    return parameters[1:] if takes_self else parameters
