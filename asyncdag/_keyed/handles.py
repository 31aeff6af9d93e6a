"""`KeyHandle`, which is what `carts[key]` gives, and `KeyedMethod`, through which users call a keyed actor."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, NoReturn, Self

from .._engine.recorder import RECORDER
from .._engine.stream import Stream
from .._errors import BindError, CompileError
from .._plan.foreign import is_node
from .._plan.keys import OpenKey, parse
from .._plan.placeholders import TRACE, Binding, ForeignCallee, record_binding
from .._plan.shapes import BINDER, MethodUse
from .._plan.specs import MethodSpec
from .._plan.template_builder import make_template
from .._plan.templates import Hole
from .calls import KeyedCall
from .directory import Directory
from .protocol import form_of
from .waits import Reading

_SIMPLE_KEYS = frozenset([str, int, bytes])


class _Target(NamedTuple):
    identity: str


class KeyHandle:
    """A reference to one keyed actor. Its public attributes are the actor's public methods, and no others.

    It can be compared, hashed, and passed to or returned from actors. Any loop or thread may use it.
    """

    __slots__ = ("__weakref__", "_directory", "_form", "_key")

    def __init__(self, directory: Directory, key: object) -> None:
        self._directory, self._key = directory, key
        is_open = type(key) not in _SIMPLE_KEYS and isinstance(parse(key, is_node), OpenKey)
        self._form = None if is_open else form_of(key)
        """It is `None` if the key has nodes or inputs in it, whose values are not known yet."""

    def __getattr__(self, name: str) -> KeyedMethod:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, so a handle cannot reach it.")
        spec = self._directory.identity.spec
        if name not in spec.methods:
            raise AttributeError(f"{spec.name} has no method {name!r}. It has: {', '.join(spec.methods) or 'none'}.")
        return KeyedMethod(self, spec.methods[name])

    @property
    def _target(self) -> _Target:
        """What `digest_work` tells handles apart by."""
        return _Target(f"{self._directory.identity.name} {(self._form or b'').hex()}")

    def __dir__(self) -> list[str]:
        return list(self._directory.identity.spec.methods)

    def __repr__(self) -> str:
        return f"<keyed actor {self._directory.identity.describe(self._key)}>"

    def _likeness(self) -> tuple[str, str, bytes]:
        if self._form is None:
            raise CompileError(f"{self!r} cannot be compared or hashed, as its key is not known yet.")
        return self._directory.identity.name, self._directory.identity.store, self._form

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyHandle) and self._likeness() == other._likeness()

    def __hash__(self) -> int:
        return hash(self._likeness())

    def __reduce__(self) -> tuple[object, ...]:
        return KeyHandle, (self._directory, self._key)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class KeyedMethod:
    """A keyed actor's method. Call it for a direct call, or use `bind` for a node of a graph."""

    __slots__ = ("__weakref__", "_after", "_handle", "_spec")

    def __init__(self, handle: KeyHandle, spec: MethodSpec, after: tuple[object, ...] = ()) -> None:
        self._handle, self._spec, self._after = handle, spec, after

    def __repr__(self) -> str:
        return f"<method {self._handle._directory.identity.describe(self._handle._key)}.{self._spec.name}>"

    def _likeness(self) -> object:
        """A method with nodes in its key or its options is equal only to itself."""
        return id(self) if self._after or self._handle._form is None else (self._handle, self._spec.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyedMethod) and self._likeness() == other._likeness()

    def __hash__(self) -> int:
        return hash(self._likeness())

    def __reduce__(self) -> tuple[object, ...]:
        if self._after:
            raise TypeError(f"after= orders the nodes of a graph, so {self._name} cannot be copied with it. Bind it.")
        return getattr, (self._handle, self._spec.name)

    @property
    def _name(self) -> str:
        return f"{self._handle._directory.identity.spec.name}.{self._spec.name}"

    @property
    def _target(self) -> _Target:
        """What `digest_work` tells methods apart by."""
        return _Target(f"{self._handle._target.identity} {self._spec.name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method. Return a coroutine for its result or, for a generator method, a stream of its items."""
        handle, spec = self._handle, self._spec
        directory = handle._directory
        if kwargs or len(args) not in spec.counts:
            spec.check(directory.identity.spec.name, args, kwargs)
        if TRACE.get() is not None:
            raise CompileError(f"{self._name} was called while a graph was being built. Use .bind(...) for a node.")
        if handle._form is None or self._after:
            reason = "after= orders the nodes of a graph" if self._after else "The key has a node in it"
            raise TypeError(f"{reason}, so {self._name} must be used with .bind(...).")
        if (recorder := RECORDER.get()) is not None:
            arguments = directory.identity.name, handle._key, *args
            return recorder.call(self._name, _Caller(directory, spec, False, True), arguments, kwargs, spec.streams)
        call = KeyedCall(directory, spec, handle._key, handle._form, args, kwargs)
        return Stream(call.stream(Reading()), self._name) if spec.streams else call.run()

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make a node that calls this method, in a function that is given to `compile`."""
        directory, spec, name = self._handle._directory, self._spec, self._name
        identity = directory.identity
        try:
            spec.check(identity.spec.name, args, kwargs)
        except TypeError as error:
            raise BindError(str(error)) from None
        actors = f"keyed {identity.name} {identity.store}"
        caller = _Caller(directory, spec, True, RECORDER.get() is not None and TRACE.get() is None)
        callee = ForeignCallee(actors, identity.spec.name, name, caller, spec.streams, "keyed actors")
        args = identity.name, self._handle._key, *args
        if (binder := BINDER.get()) is not None and TRACE.get() is None:
            use = MethodUse(f"{actors} {spec.name}", callee, name, streams=spec.streams)
            return binder.bind(use, args, kwargs, self._after)
        where = f"the arguments of {name}"
        templates = tuple([make_template(value, where) for value in args])
        named = {parameter: make_template(value, where) for parameter, value in kwargs.items()}
        return record_binding(Binding(callee, templates, named, tuple(map(Hole, self._after))))

    def options(self, **options: Any) -> KeyedMethod:
        """Return this method with `after`, a node or a list of nodes that must succeed before its node starts."""
        if unknown := [name for name in options if name != "after"]:
            raise TypeError(
                f"{unknown[0]!r} is not an option of {self._name}. A keyed actor's methods have only after."
            )
        after = options.get("after")
        nodes = () if after is None else tuple(after) if isinstance(after, list | tuple) else (after,)
        for node in nodes:
            if not is_node(node):
                raise BindError(f"after= takes a node or a list of nodes, not {type(node).__name__}.")
        return KeyedMethod(self._handle, self._spec, (*self._after, *nodes))

    def remote(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} belongs to a keyed actor, which has no .remote(). Await a direct call instead.")

    def broadcast(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} belongs to a keyed actor, which has no replicas. Call each of keys() instead.")


class _Caller:
    """The function that makes a call for a node, or for a step of a durable run.

    Its first arguments are the keyed actors' name and the key, so that a run's replay checks those too.
    """

    def __init__(self, directory: Directory, spec: MethodSpec, is_node: bool, is_step: bool) -> None:
        self._directory, self._spec, self._is_node, self._is_step = directory, spec, is_node, is_step

    def __call__(self, _: str, key: object, /, *args: Any, **kwargs: Any) -> Any:
        call = KeyedCall(self._directory, self._spec, key, form_of(key), args, kwargs, self._is_node, self._is_step)
        if not self._spec.streams:
            return call.run()
        items: AsyncGenerator[Any, None] = call.stream()
        return items if self._is_node else Stream(items, f"{self._directory.identity.spec.name}.{self._spec.name}")
