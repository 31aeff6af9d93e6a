"""The in-process backend: each actor loop is a thread. Values are pickled and take real links all the same."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import secrets
import shutil
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, TypeVar

from .._actor.processes import ActorProcess
from .._codec.names import CachedFunction, has_name
from .._codec.payloads import Payload
from .._codec.values import ValuePickler, restore
from .._graph.foreign import ForeignGraphs
from .._graph.placeholders import Placeholder
from .._graph.specs import ActorSpec
from .._interfaces import ActorConfig, ActorRef, Backend, Gone
from .._parts import parts
from .._transport import service

T = TypeVar("T")

_JOIN_SECONDS = 1.0

# Ray's actor options, so that a mistake which Ray would refuse does not pass here.
_OPTIONS = frozenset(
    """accelerator_type allow_out_of_order_execution enable_task_events enable_tensor_transport fallback_strategy
    get_if_exists label_selector lifetime max_pending_calls max_restarts max_task_retries memory name namespace num_cpus
    num_gpus object_store_memory placement_group placement_group_bundle_index placement_group_capture_child_tasks
    resources runtime_env scheduling_strategy""".split()  # noqa: SIM905
)


class _Pickler(ValuePickler):
    """Classes, code and modules are the same objects on both sides. What a function closes over is copied."""

    def reduce_other(self, value: Any) -> object:
        if parts[ForeignGraphs].is_foreign(value):
            return self.leave_gap(value, "a node of a Ray DAG")
        if isinstance(value, LocalRef | LocalFuture | _Carried | types.ModuleType):
            return self.carry(value)
        if not isinstance(value, type | types.FunctionType | CachedFunction) or has_name(value):
            return NotImplemented
        if not isinstance(value, types.FunctionType) or not value.__closure__:
            return self.carry(value)
        cells = [cell.cell_contents for cell in value.__closure__]
        return _open_function, (_Carried(value),), cells, None, None, _close_function


class _Carried:
    def __init__(self, value: object) -> None:
        self.value = value


def _open_function(carried: _Carried) -> Any:
    original: Any = carried.value
    cells = tuple(types.CellType() for _ in original.__closure__)
    function = types.FunctionType(original.__code__, original.__globals__, None, original.__defaults__, cells)
    function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
    vars(function).update(vars(original))
    return function


def _close_function(function: Any, contents: list[Any]) -> None:
    for cell, content in zip(function.__closure__, contents, strict=True):
        cell.cell_contents = content


class _Life:
    """The threads of one life of an actor."""

    def __init__(self, actor: _Actor) -> None:
        self.process = ActorProcess(actor.config, LocalRef(actor, is_weak=True), lambda: actor.kill("it exited", False))
        self._actor = actor
        self.over: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.threads: list[threading.Thread] = []
        self._start(None)

    def _start(self, group: str | None) -> None:
        import uvloop

        name = f"{self.process.spec.name} ({group or 'default'})"
        thread = threading.Thread(target=lambda: uvloop.run(self._serve(group)), name=name, daemon=True)
        thread.start()
        self.threads.append(thread)

    async def _serve(self, group: str | None) -> None:
        process = self.process
        if group is None:
            process.construct()
            for other in process.spec.limits:
                if other is not None:
                    self._start(other)
        try:
            if not self.over.done():
                process.adopt(group)
                await service.wait(self.over)
        except RuntimeError:
            if not self.over.done():  # otherwise the backend was shut down while `__init__` ran
                raise
        finally:
            if not self.over.done():
                self._actor.kill("one of its loops has ended", restart=True, life=self)
            process.abort()
            if group in process.loops:
                process.loops[group].resources.hub.close()

    def end(self) -> None:
        self.process.abort()
        service.resolve(self.over, None)


class _Actor:
    def __init__(self, backend: LocalBackend, config: ActorConfig, restarts: int) -> None:
        self.id = secrets.token_hex(8)
        self.config = config
        self.death: str | None = None
        self._backend = backend
        self._restarts = restarts
        self.notes: dict[str, str] = {}
        self.submitted: set[concurrent.futures.Future[Payload]] = set()
        self.life = _Life(self)

    def kill(self, reason: str, restart: bool, life: _Life | None = None) -> None:
        with self._backend.lock:
            if self.death is not None or life not in (None, self.life):
                return
            old = self.life
            old.process.sever()
            if restart and self._restarts and old.process.failure is None:
                self._restarts -= 1
                self.life = _Life(self)
            else:
                self.death = reason
                self._backend.forget(self)
            self._backend.ended.update(old.threads)
            old.end()

    def release(self) -> None:
        self.life.process.begin_exit()


class LocalFuture:
    """What `.remote()` gives on this backend, in place of an `ObjectRef`."""

    def __init__(self, future: concurrent.futures.Future[Payload]) -> None:
        self._future = future

    def __await__(self) -> Generator[Any, None, Any]:
        return restore((yield from service.wait(self._future).__await__()))


class LocalRef(ActorRef):
    is_shared = True  # it travels as itself, so there is no knowing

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
            life = actor.life
            answer = asyncio.ensure_future(function(life.process, *args))
            over = asyncio.ensure_future(service.wait(life.over))
            try:
                await asyncio.wait([answer, over], return_when=asyncio.FIRST_COMPLETED)
            finally:
                over.cancel()
                answer.cancel()
            if answer.done() and life is actor.life and actor.death is None:
                return answer.result()
            if answer.done() and not answer.cancelled():
                answer.exception()
            if not patient:
                break
        raise Gone(actor.death or "")

    def submit(self, function: Callable[..., Awaitable[Payload]], *args: object, name: str) -> LocalFuture:
        async def call() -> Payload:
            return await function(self._actor.life.process, *args)

        future = service.spawn(call(), on=service.Background)
        self._actor.submitted.add(future)
        future.add_done_callback(self._actor.submitted.discard)
        return LocalFuture(future)

    async def finish_submitted(self) -> None:
        for future in self._actor.submitted.copy():
            with contextlib.suppress(Exception):
                await service.wait(future)

    async def has_ended(self) -> bool:
        return self._actor.death is not None

    async def terminate(self) -> None:
        self._actor.kill("it was stopped", restart=False)

    def kill(self, restart: bool) -> None:
        self._actor.kill("it was killed", restart)

    def leave_note(self, life: str, text: str) -> None:
        self._actor.notes[life] = text

    def read_note(self, life: str) -> str:
        return self._actor.notes.get(life, "")


class LocalBackend(Backend):
    name = node = "local"
    ip = "127.0.0.1"
    pickler = _Pickler
    is_one_process = True
    polls = False  # the threads would only take the GIL from each other

    def __init__(self, namespace: str) -> None:
        self.lock = threading.RLock()
        self.ended: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._namespace = namespace
        self._actors: dict[str, _Actor] = {}
        self._named: dict[tuple[str, str], _Actor] = {}
        self._folder = tempfile.mkdtemp(prefix="asyncdag-")

    def spawn(self, config: ActorConfig, options: Mapping[str, Any]) -> LocalRef:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ValueError(f"{unknown[0]!r} is not an option for actors. They are: {', '.join(sorted(_OPTIONS))}.")
        name = options.get("name")
        if options.get("get_if_exists") and not name:
            raise ValueError("get_if_exists needs a name.")
        key = options.get("namespace") or self._namespace, name or ""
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
            weakref.finalize(ref, service.post, service.loop(), actor.release).atexit = False
        return ref

    def forget(self, actor: _Actor) -> None:
        self._actors.pop(actor.id, None)
        self._named = {key: other for key, other in self._named.items() if other is not actor}

    def find(self, name: str, namespace: str | None) -> LocalRef:
        namespace = namespace or self._namespace
        if actor := self._named.get((namespace, name)):
            return LocalRef(actor, is_weak=True)
        raise ValueError(f"There is no actor named {name!r} in namespace {namespace!r}.")

    async def revive(self, token: bytes) -> LocalRef:
        if actor := self._actors.get(token.decode()):
            return LocalRef(actor, is_weak=True)
        raise Gone

    def is_foreign(self, value: object) -> bool:
        dag = sys.modules.get("ray.dag")
        return dag is not None and isinstance(value, dag.DAGNode)

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        from .ray import dags  # the user has imported Ray, to make this node

        return dags.adopt(node, inputs, resolve)

    def socket_folder(self) -> str:
        return self._folder

    def close(self) -> None:
        for actor in list(self._actors.values()):
            actor.kill("asyncdag was shut down", restart=False)
        for thread in list(self.ended):
            with contextlib.suppress(RuntimeError):  # this very thread
                thread.join(_JOIN_SECONDS / len(self.ended or [0]))
        shutil.rmtree(self._folder, ignore_errors=True)
