"""Descriptions of an actor's class and its methods.

A handle carries an `ActorSpec` in place of the class, so a process can check and plan calls without importing the
class.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

from .._errors import CompileError
from .callables import LibraryWrapper, is_async, is_method, layers, signature_of, static_attribute
from .ray_settings import refuse_ray_method, refuse_ray_shutdown

RESERVED = ("remote", "options", "lifespan")
"""Public names of an actor's class that are not methods of its handles."""
GROUP_MARK = "__asyncdag_group__"
READONLY_MARK = "__asyncdag_readonly__"
BATCH_MARK = "__asyncdag_batch__"
SIZE_MARK = "__asyncdag_size__"
"""The marks are the attributes that `@method` and `@batch` set on a function."""

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_ANYTHING = tuple(inspect.signature(lambda *args, **kwargs: None).parameters.values())
"""The parameters `*args, **kwargs`, for a method whose real parameters cannot be known."""
_SOME_ITEMS = (inspect.Parameter("item", inspect.Parameter.POSITIONAL_ONLY), *_ANYTHING)
"""The parameters `item, /, *args, **kwargs`, for a decorated batch method."""


class Batching(NamedTuple):
    """The options of `@batch`, but for `size`, which is the user's code and stays with the class.

    `max_wait` is in seconds.
    """

    max_size: int
    max_wait: float


@dataclass(frozen=True)
class MethodSpec:
    """What a caller needs to know of one method."""

    name: str
    signature: inspect.Signature
    """Without `self` and annotations, and with `None` in place of each default."""
    group: str | None
    streams: bool
    """Whether the method is a generator, plain or async."""
    batching: Batching | None
    readonly: bool
    counts: range = field(compare=False)
    """The valid numbers of arguments for a call without keywords. This spares most calls a slow `Signature.bind`."""
    refusal: str = ""
    """Why the method cannot be called at all, if that is so. `counts` is then empty, so every call reaches `check`."""
    as_value: MethodSpec | None = None
    """For a plain generator, the spec to use with `copy=False`: the result is the generator object, not a stream."""

    def as_node(self, copy: bool) -> MethodSpec:
        """Return the spec that applies to a node of this method, given the node's `copy` option."""
        return self if copy or self.as_value is None else self.as_value

    def form(self) -> str:
        """Describe how the method is called, for comparing two classes and for error messages."""
        return f"the {'stream' if self.streams else 'method'} {self.name}{self.signature}"

    def check(self, actor: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Raise `TypeError` if the method cannot be called with these arguments."""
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
    """What a caller needs to know of an actor: its class's name and methods, and its loops."""

    name: str
    methods: Mapping[str, MethodSpec]
    limits: Mapping[str | None, int]
    """How many calls may run at once on each loop, by concurrency group. The key `None` is the default loop."""
    restarts: bool
    """Whether the actor may be restarted after it dies."""
    ranks: int = 0
    """The number of ranks if the actor is a mesh, and otherwise 0."""
    is_synchronous: bool = False
    """Whether all of the class's public methods are plain `def`s."""

    def difference(self, other: ActorSpec) -> str:
        """Describe the first difference that callers would see in another actor. Return `""` if there is none.

        Classes are compared by name and methods only, because a class's module is `__main__` in its script and has
        another name wherever the script is imported.
        """
        if (self.name, self.ranks) != (other.name, other.ranks):
            return f"it is {other.kind()}"
        for name in sorted(self.methods.keys() | other.methods.keys()):
            ours, theirs = self.methods.get(name), other.methods.get(name)
            if ours is None or theirs is None:
                return f"its class, also named {self.name}, has {'no' if ours else 'an extra'} method {name!r}"
            if ours.form() != theirs.form():
                return f"its class, also named {self.name}, has {theirs.form()} in place of {ours.form()}"
        return ""

    def kind(self) -> str:
        return f"a mesh of {self.ranks} {self.name}" if self.ranks else f"one actor of class {self.name}"

    def check_group(self, method: str, group: str | None) -> None:
        """Raise `CompileError` if the actor has no such concurrency group."""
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
    """Return the numbers of positional arguments that a signature accepts in a call without keywords."""
    parameters = signature.parameters.values()
    if any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in parameters):
        return range(0)
    positional = [p for p in parameters if p.kind in _POSITIONAL]
    most = sys.maxsize - 1 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    return range(sum(p.default is p.empty for p in positional), most + 1)


def describe_class(cls: type, limits: Mapping[str | None, int], restarts: bool) -> ActorSpec:
    """Return the spec of an actor's class. Raise `CompileError` if a method names an undeclared concurrency group."""
    refuse_ray_shutdown(cls)
    methods = {}
    for name in dir(cls):
        if not name.startswith("_") and name not in RESERVED and is_method(member := inspect.getattr_static(cls, name)):
            methods[name] = describe_method(cls, name, member)
    is_synchronous = not any(is_async(inspect.getattr_static(cls, name)) for name in methods)
    spec = ActorSpec(cls.__name__, methods, limits, restarts, is_synchronous=is_synchronous)
    for method in methods.values():
        spec.check_group(method.name, method.group)
    return spec


def describe_method(cls: type, name: str, member: object) -> MethodSpec:
    """Return the spec of a method. `member` is the object in the class's namespace, with all of its decorators."""
    chain = _written_layers(member)
    # A plain wrapper passes on the result of what it wraps, so the outermost `async def` or generator sets the kind.
    all_flags = (layer.__code__.co_flags for layer in chain if type(layer) is FunctionType)
    flags = next((flags for flags in all_flags if flags & _SUSPENDS), 0)
    is_plain_generator = bool(flags & inspect.CO_GENERATOR and not flags & inspect.CO_ITERABLE_COROUTINE)
    streams = is_plain_generator or bool(flags & inspect.CO_ASYNC_GENERATOR)
    batching: Batching | None = mark_of(chain, BATCH_MARK)
    # Only the outermost layer says what a call may pass, because a decorator can add parameters or supply arguments.
    parameters = _parameters(chain[0], follow_wrapped=False)
    if batching:
        parameters = _parameters(chain[0], follow_wrapped=True)
        if _is_decorated(chain) and not (len(parameters) == 1 and parameters[0].kind in _POSITIONAL):
            parameters = _SOME_ITEMS
        elif not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(
                f"{cls.__name__}.{name} is a batch method, so it must take one list for each of its named parameters."
            )
    # Drop the default values, which could refer to something that another process cannot import.
    signature = inspect.Signature([p if p.default is p.empty else p.replace(default=None) for p in parameters])
    group, readonly = mark_of(chain, GROUP_MARK), mark_of(chain, READONLY_MARK) is True
    refuse_ray_method(f"{cls.__name__}.{name}", chain, group)
    spec = MethodSpec(name, signature, group, streams, batching, readonly, positional_counts(signature))
    return replace(spec, as_value=replace(spec, streams=False)) if is_plain_generator and not batching else spec


def _written_layers(member: object) -> list[object]:
    """Return a method's `layers` as the user wrote them, without the library's own wrappers."""
    return [layer for layer in layers(member) if not issubclass(type(layer), LibraryWrapper)]


def _is_decorated(chain: list[object]) -> bool:
    """Return whether a method has a wrapper other than `classmethod` and `staticmethod`."""
    return any(type(layer) not in (classmethod, staticmethod) for layer in chain[:-1])


def batch_signature(member: object) -> inspect.Signature | None:
    """Return the signature, with its real defaults, to which the arguments of each call of a batch method are bound.

    Return `None` if a decorator may have changed the parameters. The arguments are then passed on as they are given.
    """
    chain = _written_layers(member)
    parameters = _parameters(chain[0], follow_wrapped=True)
    takes_one = len(parameters) == 1 and parameters[0].kind in _POSITIONAL
    return inspect.Signature(parameters) if takes_one or not _is_decorated(chain) else None


def mark_of(chain: list[object], name: str) -> Any:
    """Return the value of a mark on the outermost of a method's layers that has it, or `None`."""
    return next((mark for layer in chain if (mark := static_attribute(layer, name)) is not None), None)


def _parameters(member: Any, follow_wrapped: bool) -> Sequence[inspect.Parameter]:
    """Return a method's parameters, without `self` or `cls`.

    Any callable but a plain function is taken to accept anything, as there is no telling how it binds to an instance.
    """
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    if follow_wrapped:
        function = inspect.unwrap(function)
    if type(function) is not FunctionType:
        return _ANYTHING
    parameters = list(signature_of(function, follow_wrapped=False).parameters.values())
    takes_self = type(member) is not staticmethod and parameters and parameters[0].kind in _POSITIONAL
    return parameters[1:] if takes_self else parameters
