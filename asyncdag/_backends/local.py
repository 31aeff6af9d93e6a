"""The local backend, which runs each actor loop as a thread of the calling process.

Values are still pickled and still cross real links, so a program behaves as it would on Ray. This module also imitates
the Ray features that programs rely on: restarts, named actors, `.remote()` calls, and stopping an actor when its last
strong reference is dropped.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import os
import secrets
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from .._interfaces import ActorConfig, ActorRef, Backend, Gone, ListedActor, ListedPool, ReferenceId, RemoteCall
from .._plan.placeholders import Placeholder
from .._plan.specs import ActorSpec
from .._runtime.context import CURRENT
from .._transport import service
from .._wire.addresses import Address
from .._wire.failures import Failure
from .._wire.payloads import Payload, own
from .._wire.values import restore
from .._worker.actor_process import ActorProcess
from .._worker.arguments import with_values
from .._worker.sequencer import Sequencer, Ticket
from .local_pickler import LocalPickler

T = TypeVar("T")

_JOIN_SECONDS = 1.0
"""How long `LocalBackend.close` waits, in total, for the actors' threads to end."""

# The actor options that Ray accepts. Any other is refused here too, so that local tests catch the mistake.
_OPTIONS = frozenset(
    """accelerator_type allow_out_of_order_execution enable_task_events enable_tensor_transport fallback_strategy
    get_if_exists label_selector lifetime max_pending_calls max_restarts max_task_retries memory name namespace num_cpus
    num_gpus object_store_memory placement_group placement_group_bundle_index placement_group_capture_child_tasks
    resources runtime_env scheduling_strategy""".split()  # noqa: SIM905
)

_SERVED: contextvars.ContextVar[ReferenceId] = contextvars.ContextVar("asyncdag.served")
"""The id of the `.remote()` call that a task is serving."""


class _Incarnation:
    """One incarnation of a local actor: its `ActorProcess`, and a thread for each of its loops."""

    def __init__(self, actor: _Actor) -> None:
        ref = LocalRef(actor, is_weak=True)
        self.process = ActorProcess(actor.config, ref, lambda: actor.kill("it exited", False), actor.restarts)
        self._actor = actor
        self.over: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Resolved when this incarnation is killed, which makes each of its threads exit."""
        self.threads: list[threading.Thread] = []
        self._start(None)

    def _start(self, group: str | None) -> None:
        import uvloop

        name = f"{self.process.spec.name} ({group or 'default'})"
        thread = threading.Thread(target=lambda: uvloop.run(self._serve(group)), name=name, daemon=True)
        contextvars.Context().run(thread.start)  # The thread is no part of a call that is starting this actor.
        self.threads.append(thread)

    async def _serve(self, group: str | None) -> None:
        """Run the loop of one concurrency group until the incarnation ends. This is the main coroutine of each thread.

        The default loop (`group` is `None`) first runs the actor's `__init__`, and then starts the other threads.
        """
        process = self.process
        self._actor.backend.incarnations[asyncio.get_running_loop()] = process.incarnation
        if group is None:
            await self._actor.wait_for(self._actor.config.references.values())
            if self.over.done():
                return
            process.construct()
            for other in process.spec.limits:
                if other is not None:
                    self._start(other)
        try:
            if not self.over.done():
                process.adopt(group)
                await service.wait(self.over)
        except RuntimeError:
            if not self.over.done():  # Otherwise the error means that the backend was shut down during `__init__`.
                raise
        finally:
            if not self.over.done():
                self._actor.kill("one of its loops has ended", restart=True, incarnation=self)
            process.abort()
            if group in process.loops:
                process.loops[group].resources.hub.close()

    def end(self) -> None:
        self.process.abort()
        service.resolve(self.over, None)


class _Actor:
    """The state of a local actor that outlives its incarnations. It plays the part of Ray's record of an actor."""

    def __init__(self, backend: LocalBackend, config: ActorConfig, restarts: int) -> None:
        self.id = secrets.token_hex(8)
        self.config = config
        self.death: str | None = None
        """Why the actor died permanently, or `None` if it is running or restarting."""
        self.backend = backend
        self._max_restarts, self.restarts = restarts, 0
        self.notes: dict[str, str] = {}
        self.address: Address | None = None
        self.submitted: dict[concurrent.futures.Future[Payload], ReferenceId] = {}
        """The id of each unfinished `.remote()` call, by its future."""
        self._waits: set[concurrent.futures.Future[None]] = set()
        self._sequencers: dict[tuple[str, str | None], Sequencer] = {}
        self._numbers = itertools.count(1)
        self.incarnation = _Incarnation(self)

    async def wait_for(self, references: Iterable[Any]) -> None:
        """Wait until every `LocalFuture` in `references` is done, or until the actor has died permanently."""
        for reference in references:
            self._waits.add(wait := concurrent.futures.Future[None]())
            try:
                reference.future.add_done_callback(lambda _, wait=wait: service.resolve(wait, None))
                if self.death is None:
                    await service.wait(wait)
            finally:
                self._waits.discard(wait)

    async def serve(self, call: RemoteCall, caller: str) -> Payload:
        """Run one `.remote()` call, keeping it in order with the same caller's other calls if the call requires that.

        This runs on the background loop, which starts tasks in the order in which the calls were made. So calls can be
        numbered as they arrive, and none has to wait for an earlier call that is still on its way.
        """
        if not call.is_ordered:
            return await self._run(call, None)
        key = caller, call.group
        sequencer = self._sequencers.setdefault(key, Sequencer())
        try:
            with sequencer.arrive(next(self._numbers), previous=0) as ticket:
                return await self._run(call, ticket)
        finally:
            if sequencer.is_idle and self._sequencers.get(key) is sequencer:
                del self._sequencers[key]

    async def _run(self, call: RemoteCall, ticket: Ticket | None) -> Payload:
        await self.wait_for(call.references)
        if call.references and self.death is not None:
            raise Failure.died(self.config.spec.name, self.death).error()
        values = [*map(_value_of, cast(Sequence[LocalFuture], call.references))]
        return await call.function(self.incarnation.process, ticket, values, *call.args)

    def kill(self, reason: str, restart: bool, incarnation: _Incarnation | None = None) -> None:
        """End the current incarnation, and either start another or record `reason` as the cause of a permanent death.

        The actor restarts only if `restart` is true, it has a restart left, and neither its `__init__` nor a lifespan
        has failed. If `incarnation` is given and has already been replaced, nothing happens.
        """
        with self.backend.lock:
            if self.death is not None or incarnation not in (None, self.incarnation):
                return
            old = self.incarnation
            old.process.sever()
            if restart and self.restarts != self._max_restarts and old.process.failure is None:
                self.restarts += 1
                self.address = None
                self.incarnation = _Incarnation(self)
            else:
                self.death = reason
                self.backend.forget(self)
                for wait in list(self._waits):
                    service.resolve(wait, None)
            self.backend.ended.update(old.threads)
            old.end()


def _release(reference: weakref.ref[_Actor]) -> None:
    """Begin an orderly exit of an actor whose strong reference has been dropped."""
    if (actor := reference()) is not None:
        actor.incarnation.process.begin_exit()


class LocalFuture:
    """The result of `.remote()` on the local backend, in place of a Ray `ObjectRef`. Await it to get the value."""

    def __init__(self, future: concurrent.futures.Future[Payload]) -> None:
        self.future = future

    def __await__(self) -> Generator[Any, None, Any]:
        waiting = service.wait(self.future)
        del self  # Break a reference cycle: the future will hold the exception, whose traceback holds this frame.
        return restore((yield from waiting.__await__()))


def _value_of(reference: LocalFuture) -> Any:
    """Return a copy of a finished call's result, or raise a copy of its exception."""
    if (error := reference.future.exception()) is not None:
        # Raising the original would make a reference cycle: its traceback would lead to the future that holds it.
        raise Failure.raised(error, "a call whose reference was an argument").error()
    return restore(reference.future.result())


class _ValueOf:
    """Unpickles as the value of a `LocalFuture` that was passed to an actor's `__init__`.

    If the future has failed, unpickling raises its error. That ends the actor in the same way as a failing `__init__`.
    """

    def __init__(self, reference: object) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[object, ...]:
        return _value_of, (self._reference,)


class LocalRef(ActorRef):
    """A reference to an actor of the local backend."""

    is_shared = True  # A `LocalRef` is passed by identity and never pickled, so assume that others hold it.

    def __init__(self, actor: _Actor, is_weak: bool) -> None:
        self._actor = actor
        self.id = actor.id
        self.is_weak = is_weak

    def spec(self) -> ActorSpec:
        return self._actor.config.spec

    def weak(self) -> LocalRef:
        return LocalRef(self._actor, is_weak=True)

    def token(self) -> bytes:
        return self.id.encode()

    async def ask(self, function: Callable[..., Awaitable[T]], *args: object, patient: bool = False) -> T:
        actor = self._actor
        while actor.death is None:
            incarnation = actor.incarnation
            answer = asyncio.ensure_future(function(incarnation.process, *args))
            over = asyncio.ensure_future(service.wait(incarnation.over))
            try:
                await asyncio.wait([answer, over], return_when=asyncio.FIRST_COMPLETED)
            finally:
                over.cancel()
                answer.cancel()
            # Take the lock, since another thread may be killing this incarnation. An incarnation that has cut its links
            # must not answer.
            with actor.backend.lock:
                is_alive = incarnation is actor.incarnation and actor.death is None
            if answer.done() and is_alive:
                return answer.result()
            if answer.done() and not answer.cancelled():
                # Retrieve any exception, so that asyncio does not log it.
                answer.exception()
            if not patient:
                break
        raise Gone(actor.death or "")

    def submit(self, call: RemoteCall) -> LocalFuture:
        future = service.spawn(self._serve(call, self._actor.backend.caller()), on=service.Background)
        self._actor.submitted[future] = self.id, f"{id(call):x}"
        future.add_done_callback(self._actor.submitted.pop)
        return LocalFuture(future)

    async def _serve(self, call: RemoteCall, caller: str) -> Payload:
        """Serve a call while holding `self`, so that a pending call keeps its actor alive, as it does on Ray."""
        _SERVED.set((self.id, f"{id(call):x}"))
        try:
            return await self._actor.serve(call, caller)
        finally:
            del self  # An exception's traceback holds this frame, which would keep the actor alive.

    async def finish_submitted(self) -> None:
        for future in self._actor.submitted.copy():
            with contextlib.suppress(Exception):
                await service.wait(future)

    async def has_ended(self) -> bool:
        return self._actor.death is not None

    async def restarts(self) -> int:
        return self._actor.restarts

    async def terminate(self) -> None:
        self._actor.kill("it was stopped", restart=False)

    def kill(self, restart: bool) -> None:
        self._actor.kill("it was killed", restart)

    def leave_note(self, incarnation: str, text: str) -> None:
        self._actor.notes[incarnation] = text

    def read_note(self, incarnation: str) -> str:
        return self._actor.notes.get(incarnation, "")

    def advertise(self, address: Address) -> None:
        self._actor.address = address


class _Pickler(LocalPickler):
    reference_types = LocalRef, LocalFuture


class LocalBackend(Backend):
    """The backend that runs actors on threads of this process."""

    name = node = "local"
    ip = "127.0.0.1"
    pickler = _Pickler
    reference_type = LocalFuture
    is_one_process = True
    polls = False  # Busy polling would only make the loops' threads compete for the GIL.

    def __init__(self, namespace: str) -> None:
        self.lock = threading.RLock()
        """Guards the tables of actors, and the replacement of an actor's incarnation."""
        self.ended: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        """The threads of killed incarnations, which `close` waits for."""
        self.incarnations: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, str] = weakref.WeakKeyDictionary()
        """Maps each actor loop to the id of the incarnation that it belongs to."""
        self._namespace = namespace
        self._actors: dict[str, _Actor] = {}
        self._named: dict[tuple[str, str], _Actor] = {}
        self._pools: list[ListedPool] = []
        self._folder = tempfile.mkdtemp(prefix="asyncdag-")
        if "ray" in sys.modules:  # The program may await Ray's DAG nodes, and importing `dags` makes them awaitable.
            from .ray import dags  # noqa: F401

    def caller(self) -> str:
        """Return the id of the incarnation whose code is running, or `""` for code outside any actor.

        `.remote()` calls are kept in order for each caller. On Ray a caller is a process, and this id stands in for
        that.
        """
        loop = activity.resources.loop if (activity := CURRENT.get()) else asyncio._get_running_loop()
        return self.incarnations.get(loop, "") if loop else ""

    def spawn(self, config: ActorConfig, options: Mapping[str, Any]) -> LocalRef:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ValueError(f"{unknown[0]!r} is not an option for actors. They are: {', '.join(sorted(_OPTIONS))}.")
        name = options.get("name")
        if options.get("get_if_exists") and not name:
            raise ValueError("get_if_exists needs a name.")
        key = options.get("namespace") or self._namespace, name or ""
        if config.references:
            values = map(_ValueOf, config.references.values())
            config = config._replace(recipe=own(with_values(config.recipe, config.references, values)))
        with self.lock:
            if key in self._named:
                if options.get("get_if_exists"):
                    return LocalRef(self._named[key], is_weak=True)
                raise ValueError(f"The name {name!r} is already taken, in namespace {key[0]!r}.")
            actor = _Actor(self, config, options.get("max_restarts", 0))
            self._actors[actor.id] = actor
            if name:
                self._named[key] = actor
        ref = LocalRef(actor, is_weak=False)
        if options.get("lifetime") != "detached":
            # The finaliser holds the actor weakly, or it could keep `ref` alive for ever. Even a dead actor may lead
            # back to its own `ref`, because the ranks of a mesh refer to each other.
            weakref.finalize(ref, service.post, service.loop(), _release, weakref.ref(actor)).atexit = False
        return ref

    def forget(self, actor: _Actor) -> None:
        """Remove a dead actor from the tables, which frees its name."""
        self._actors.pop(actor.id, None)
        self._named = {key: other for key, other in self._named.items() if other is not actor}

    def find(self, name: str, namespace: str | None) -> LocalRef:
        namespace = namespace or self._namespace
        with self.lock:  # A new actor's thread may ask for its own name before `spawn` has recorded it.
            if actor := self._named.get((namespace, name)):
                return LocalRef(actor, is_weak=True)
        raise ValueError(f"There is no actor named {name!r} in namespace {namespace!r}.")

    async def revive(self, token: bytes) -> LocalRef:
        if actor := self._actors.get(token.decode()):
            return LocalRef(actor, is_weak=True)
        raise Gone

    async def list_actors(self) -> list[ListedActor]:
        with self.lock:
            names, where = {actor: name for (_, name), actor in self._named.items()}, (self.node, self.ip, os.getpid())
            return [
                ListedActor(actor.id, actor.config.spec.name, names.get(actor), actor.restarts, *where, actor.address)
                for actor in self._actors.values()
            ]

    async def list_pools(self) -> list[ListedPool]:
        return self._pools

    async def advertise_pools(self, pools: Sequence[ListedPool]) -> bool:
        self._pools = list(pools)
        return True

    def awaited_references(self) -> Callable[[asyncio.Future[Any]], ReferenceId | None]:
        with self.lock:
            submitted = [one for actor in self._actors.values() for one in actor.submitted.copy().items()]
        return {waiter: id for future, id in submitted for waiter in service.waiters_of(future).copy()}.get

    def served_reference(self, context: contextvars.Context) -> ReferenceId | None:
        return context.get(_SERVED)

    def is_foreign(self, value: object) -> bool:
        dag = sys.modules.get("ray.dag")
        return dag is not None and isinstance(value, dag.DAGNode)

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        from .ray import dags

        return dags.adopt(node, inputs, resolve)

    def cluster_id(self) -> str:
        return os.path.basename(self._folder)

    def socket_folder(self) -> str:
        return self._folder

    def close(self) -> None:
        for actor in list(self._actors.values()):
            actor.kill("asyncdag was shut down", restart=False)
        for thread in list(self.ended):
            with contextlib.suppress(RuntimeError):  # Raised if `thread` is the current thread.
                thread.join(_JOIN_SECONDS / len(self.ended or [0]))
        shutil.rmtree(self._folder, ignore_errors=True)
