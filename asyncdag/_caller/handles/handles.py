"""Handles to actors and pools, and the three ways to call their methods."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

from ..._actor.context import CURRENT
from ..._actor.resources import LoopResources
from ..._actor.scattering import OUTSIDE_A_MESH, Scatter
from ..._codec.failures import Failure
from ..._codec.values import Symbolic
from ..._errors import BindError, CompileError
from ..._graph.capturing import make_template
from ..._graph.foreign import ForeignGraphs
from ..._graph.placeholders import TRACE, Binding, record
from ..._graph.shapes import BINDER, Use
from ..._graph.specs import MethodSpec
from ..._graph.templates import Hole
from ..._interfaces import ActorRef
from ..._parts import parts
from ..._routing.keys import OpenKey, parse
from ..._transport import service
from ..deployments.endpoints import Callee, Endpoint, Endpoints
from ..executions.executions import Execution
from ..executions.executors import Executor
from ..executions.iterators import Stream
from ..executions.relaying import call_executor, submit
from ..pools.broadcasts import call_all
from ..pools.directory import Roster
from ..pools.pools import Origin, Pool, Pools
from .stopping import current_inventory, mark_dead, send_earlier_calls, stop_actor, stop_or_kill

A = TypeVar("A")

_OPTIONS = ("concurrency_group", "after", "copy", "readonly", "spread", "key")
_binder, _trace = BINDER.get, TRACE.get  # or each call would make a bound method


@dataclass(slots=True, repr=False, eq=False)
class BoundMethod:
    _target: Callee
    _spec: MethodSpec
    _group: str | None = None
    _after: tuple[object, ...] = ()
    _copy: bool = True
    _readonly: bool | None = None
    _spread: bool = False
    _key: int | OpenKey | None = None
    _executors: dict[bool, Executor] = field(default_factory=dict)
    _use: Use | None = None

    def __repr__(self) -> str:
        return f"<method {self._name}>"

    def __reduce__(self) -> tuple[object, ...]:
        options = self._copy, self._readonly, self._spread, self._key
        return _bound_method, (Handle(self._target), self._spec.name, self._group, *options)

    @property
    def _name(self) -> str:
        return f"{self._target.spec.name}.{self._spec.name}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call over the fast link. Cancelling the call returns at once, and cancels the method."""
        spec = self._spec
        if kwargs or len(args) not in spec.counts:
            spec.check(self._target.spec.name, args, kwargs)
        if _trace() is not None:
            raise CompileError(f"{self._name} was called while a graph was being built. Use .bind(...) for a node.")
        packed = bool(kwargs) or len(args) != 1
        executor = self._executors.get(packed) or self._executor(packed)
        inputs = ((args, kwargs),) if packed else args
        execution = Execution(executor, (self._target,), inputs)
        if self._key is not None:
            execution.keys = {0: self._digest()}
        return Stream(execution.stream(self), self._name) if spec.streams else execution.run()

    def _digest(self) -> int | None:
        if isinstance(self._key, OpenKey):
            raise TypeError(
                f"The key has {self._key.sources[0]!r} in it, so {self._name} must be used with .bind(...)."
            )
        return self._key

    async def broadcast(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every replica that is not dead, and return their results.

        The first exception is raised when all have ended. Cancelling it cancels the calls.
        """
        if self._spec.streams:
            raise TypeError(
                f"{self._name} is a stream, which cannot be broadcast. Call each of asyncdag.replicas(pool)."
            )
        self._spec.check(self._target.spec.name, args, kwargs)
        group, name = self._call_group(), self._spec.name
        return await call_all(
            self._target, lambda one: BoundMethod(one, one.spec.methods[name], group)(*args, **kwargs)
        )

    def _executor(self, packed: bool) -> Executor:
        executor = self._executors[packed] = call_executor(self._target, self._spec, self._call_group(), packed)
        return executor

    def _call_group(self) -> str | None:
        if self._after:
            raise TypeError(f"after= orders the nodes of a graph, so {self._name} must be used with .bind(...).")
        return self._spec.group if self._group is None else self._group

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call through Ray, and return an `ObjectRef` for the result."""
        self._spec.check(self._target.spec.name, args, kwargs)
        if self._spec.streams:
            raise TypeError(f"{self._name} is a stream, which has no ObjectRef. Iterate over a direct call instead.")
        return submit(self._target, self._spec, self._call_group(), self._digest(), (args, kwargs))

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make a node of a graph. Arguments that are not placeholders are captured now."""
        if kwargs or len(args) not in self._spec.counts:
            try:
                self._spec.check(self._target.spec.name, args, kwargs)
            except TypeError as error:
                raise BindError(str(error)) from None
        if (binder := _binder()) is not None and _trace() is None:
            node = binder.bind(self._use or self._describe(), args, kwargs, self._after)
            if self._key is not None and self._target.pooled:
                binder.set_key(node, self._key)
            return node
        where = f"the arguments of {self._name}"
        if not self._target.spec.ranks and Scatter in map(type, (*args, *kwargs.values())):
            raise BindError(f"{OUTSIDE_A_MESH} to {self._name}.")
        templates = tuple([make_template(value, where) for value in args])
        named = {name: make_template(value, where) for name, value in kwargs.items()}
        key = self._key
        after = tuple(map(Hole, (*self._after, *key.sources) if isinstance(key, OpenKey) else self._after))
        return record(Binding((self._target, self._spec), templates, named, after, *self._options(), key))

    def _options(self) -> tuple[str | None, bool, bool, bool]:
        return self._group, self._copy, self._spec.readonly if self._readonly is None else self._readonly, self._spread

    def _describe(self) -> Use:
        target, spec = self._target, self._spec
        options = *self._options(), self._key is not None and target.pooled
        key = f"{target.serial} {spec.name} {options}"
        self._use = Use(key, (target, spec), self._name, target, spec.streams, *options)
        return self._use

    def options(self, **options: Any) -> BoundMethod:
        """Return this method with `concurrency_group`, `after`, `copy`, `readonly`, `spread` or `key` set."""
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"{unknown[0]!r} is not an option of {self._name}. They are: {', '.join(_OPTIONS)}.")
        group = options.get("concurrency_group", self._group)
        self._target.spec.check_group(self._spec.name, group)
        after = options.get("after")
        nodes = () if after is None else tuple(after) if isinstance(after, list | tuple) else (after,)
        for node in nodes:
            if not isinstance(node, Symbolic) and not parts[ForeignGraphs].is_foreign(node):
                raise BindError(f"after= takes a node or a list of nodes, not {type(node).__name__}.")
        copy = bool(options.get("copy", self._copy))
        readonly = bool(options["readonly"]) if "readonly" in options else self._readonly
        spread = bool(options.get("spread", self._spread))
        key = parse(options["key"]) if "key" in options else self._key
        return BoundMethod(self._target, self._spec, group, (*self._after, *nodes), copy, readonly, spread, key)


def _bound_method(handle: Handle, name: str, group: str | None, *options: Any) -> BoundMethod:
    return BoundMethod(handle._target, handle._target.spec.methods[name], group, (), *options)


class Handle:
    """Stands for an actor or a pool. Its public attributes are the actor's methods, and no others."""

    def __init__(self, target: Callee, made: bool = False, copied: bool = False) -> None:
        self._target = target
        self._made = made
        """Whether it is from the call that started its actor, or that made its pool."""
        self._copied = copied

    def __getattr__(self, name: str) -> BoundMethod:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, so a handle cannot reach it.")
        spec = self._target.spec
        if name not in spec.methods:
            raise AttributeError(f"{spec.name} has no method {name!r}. It has: {', '.join(spec.methods) or 'none'}.")
        method = vars(self)[name] = BoundMethod(self._target, spec.methods[name])
        return method

    def __getitem__(self, function: object) -> BoundMethod:
        """`mesh[Trainer.step]` is `mesh.step`, in a form from which type checkers can tell the results' type."""
        name = getattr(function, "__name__", None)
        if not self._target.spec.ranks or not isinstance(name, str):
            raise TypeError(
                f"{self!r} cannot be indexed by {function!r}. Only a mesh can be, by a method of its class."
            )
        return cast(BoundMethod, getattr(self, name))

    __iter__ = None

    def __dir__(self) -> list[str]:
        return list(self._target.spec.methods)

    def __repr__(self) -> str:
        target = self._target
        if isinstance(target, Pool):
            return f"<pool of {len(target.replicas)} {target.spec.name}>"
        kind = f"mesh of {target.spec.ranks}" if target.spec.ranks else "actor"
        return f"<{target.spec.name} {kind} {target.replicas[0].ref.id[:8]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._target.is_like(other._target)

    def __hash__(self) -> int:
        return hash(self._target.likeness)

    def __reduce__(self) -> tuple[object, ...]:
        target = self._target
        return (_revive_pool, target.share()) if isinstance(target, Pool) else (_revive, (target.replicas[0].ref,))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        made = made_by(self)
        if made and isinstance(self._target, Pool):
            self._target.stopped = True
        starting = [endpoint.ref for endpoint in made if endpoint.address is None and endpoint.death is None]
        if exc_info[0] is not None and starting:  # perhaps a timeout, on an actor that will never start
            await service.wait(service.spawn(stop_or_kill(starting)))
        await _stop(made)


def made_by(handle: Handle) -> list[Endpoint]:
    """Return the actors that leaving its `async with` stops."""
    target = handle._target
    if not handle._made:
        return []
    if isinstance(target, Pool):
        return [member.endpoint for member in target.members if member.made]
    return list(target.replicas)


def _revive(ref: ActorRef) -> Handle:
    current_inventory()
    return handle_for(ref)


def _revive_pool(origin: Origin, roster: Roster, directory: ActorRef | None) -> Handle:
    current_inventory()
    return Handle(parts[Pools].revive(origin, roster, directory), copied=True)


def handle_for(ref: ActorRef) -> Handle:
    return Handle(parts[Endpoints].of(ref))


def target_of(handle: object, asker: str) -> Callee:
    if not isinstance(handle, Handle):
        raise TypeError(f"{asker} takes handles of asyncdag actors, from .remote(), not {type(handle).__name__}.")
    return handle._target


def get_actor(name: str, namespace: str | None = None) -> Any:
    """Find a named actor, or raise `ValueError`. The handle does not keep the actor alive."""
    return handle_for(current_inventory().backend.find(name, namespace))


def pool(handles: Iterable[A]) -> A:
    """Return a handle over replicas. Each attempt uses the least busy live one for all of its nodes on the pool.

    `asyncdag.replicas` changes its members.
    """
    given = list(handles)
    targets = [target_of(handle, "pool") for handle in given]
    for target in targets:
        target.catch_up_now()
    replicas = {replica.key: replica for target in targets for replica in target.serving}
    if not replicas:
        raise ValueError("The pool is empty. Give it at least one actor.")
    made = {endpoint for handle in given for endpoint in made_by(cast(Handle, handle))}
    current_inventory()
    return cast(A, Handle(parts[Pools].make(list(replicas.values()), made), made=True))


async def stop(handle: object) -> None:
    """Let an actor finish the calls that were made before this and its lifespan, and wait for it to end.

    A pool's replicas all stop. What leaving the lifespan raises is raised here. If this is cancelled, the
    actor goes on stopping.
    """
    target = target_of(handle, "stop")
    if isinstance(target, Pool):
        target.stopped = True
        if target.following is not None:  # the calls that have waited for it to catch up come first
            await target.catch_up()
            await service.turn()
    await _stop(target.replicas)


async def _stop(endpoints: Iterable[Endpoint]) -> None:
    alive = [endpoint for endpoint in endpoints if endpoint.death is None]
    if (activity := CURRENT.get()) is not None:
        # A call that stops its own actor cannot wait, as the actor waits for that call.
        for itself in [endpoint for endpoint in alive if Handle(endpoint) == activity.resources.actor.handle()]:
            alive.remove(itself)
            service.post(activity.resources.loop, _stop_own_actor, activity.resources, itself)
    stopping = await _begin_stopping(alive) if alive else []
    failures = [await service.wait(future) for future in stopping]
    for failure in failures:
        if failure is not None:
            raise failure.error()


def _stop_own_actor(resources: LoopResources, endpoint: Endpoint) -> None:
    resources.start_task(_begin_stopping([endpoint]), f"{endpoint.spec.name} (stopping)")


async def _begin_stopping(endpoints: list[Endpoint]) -> list[concurrent.futures.Future[Failure | None]]:
    try:
        await asyncio.sleep(0)  # for the calls whose tasks have been made, and have yet to run
        await send_earlier_calls({endpoint.ref.id for endpoint in endpoints})
    finally:
        stopping = [service.spawn(stop_actor(endpoint.ref)) for endpoint in endpoints]
    return stopping


def kill(handle: object, restart: bool = False) -> None:
    """Kill an actor, or a pool's replicas, without waiting. With `restart`, `max_restarts` applies."""
    target = target_of(handle, "kill")
    target.catch_up_now()
    for endpoint in target.replicas:
        if restart and endpoint.spec.restarts and endpoint.death is None:
            for twin in parts[Endpoints].known(endpoint.ref.id):
                twin.killed_for_restart()
        else:
            mark_dead(endpoint.ref.id, "it was killed with asyncdag.kill")
        endpoint.ref.kill(restart)
