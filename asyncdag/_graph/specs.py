"""What a caller knows of an actor's class, without having the class."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import CompileError

RESERVED = ("remote", "options", "lifespan")
GROUP_MARK = "__asyncdag_group__"
BATCH_MARK = "__asyncdag_batch__"

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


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
    counts: range = field(compare=False)
    """The numbers of positional arguments that fit, which spares most calls a `Signature.bind`."""

    def check(self, actor: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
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

    def check_group(self, method: str, group: str | None) -> None:
        if group in self.limits:
            return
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
        if name.startswith("_") or name in RESERVED:
            continue
        member = inspect.getattr_static(cls, name)
        wraps_function = callable(member) and inspect.isfunction(inspect.unwrap(member))
        if wraps_function or isinstance(member, classmethod):
            methods[name] = _describe_method(cls, name, member)
    spec = ActorSpec(cls.__name__, methods, limits, restarts)
    for method in methods.values():
        spec.check_group(method.name, method.group)
    return spec


def _describe_method(cls: type, name: str, member: object) -> MethodSpec:
    function = getattr(cls, name)
    parameters = list(inspect.signature(function).parameters.values())
    if not isinstance(member, staticmethod | classmethod) and parameters and parameters[0].kind in _POSITIONAL:
        del parameters[0]
    # Annotations and defaults stay behind: they could name what another process cannot import.
    signature = inspect.Signature(
        [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None) for p in parameters]
    )
    streams = inspect.isasyncgenfunction(function) or inspect.isasyncgenfunction(inspect.unwrap(function))
    batching = getattr(function, BATCH_MARK, None)
    if batching and (streams or len(parameters) != 1 or parameters[0].kind not in _POSITIONAL):
        raise TypeError(f"{cls.__name__}.{name} is a batch method, so it must take one list and return a list.")
    group = getattr(function, GROUP_MARK, None)
    return MethodSpec(name, signature, group, streams, batching, positional_counts(signature))
