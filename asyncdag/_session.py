"""Starting and ending the backend, and what this process has made on it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import anyio

from ._actor.processes import drain
from ._caller.deployments import problems
from ._caller.deployments.endpoints import Endpoint, forget_endpoints, known_endpoints
from ._caller.executions.executors import Runner
from ._codec import values as codec
from ._codec.failures import unpack_failure
from ._interfaces import Active, ActorRef, Backend, Gone, Payload
from ._transport import service, settings
from ._transport.hubs import all_hubs

T = TypeVar("T")

_NAMESPACE = "asyncdag"
_STOP_SECONDS = 5.0
_HEAD_START_SECONDS = 1.0
_LINGER_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0

logger = logging.getLogger("asyncdag")


class Session:
    def __init__(self, backend: Backend, options: dict[str, Any]) -> None:
        self.backend = backend
        self.options = options
        self.actors: dict[str, ActorRef] = {}
        """Weak references to those made here, detached ones aside, oldest first."""
        self.graphs: dict[Runner, None] = {}
        self.closers: list[Callable[[], None]] = []

    def adopt(self, endpoint: Endpoint) -> None:
        self.actors[endpoint.ref.id] = endpoint.ref.weak()
        # A program's handles go when its main function returns. Hold on until `shutdown` has had its chance to wait
        # for their lifespans, as nothing can wait for an actor that the backend is already ending.
        loop = service.loop()
        later = loop.call_later, _LINGER_SECONDS, self._let_go, endpoint.ref
        weakref.finalize(endpoint, service.post, loop, *later).atexit = False

    def _let_go(self, ref: ActorRef) -> None:
        if ref.id in self.actors:
            service.spawn(self._forget_when_ended(ref.id))

    async def _forget_when_ended(self, actor: str) -> None:
        """Others may hold handles to it, and nothing announces that the last has gone."""
        pause = _LINGER_SECONDS
        while actor in self.actors:
            await anyio.sleep(pause)
            if (ref := self.actors.get(actor)) and self.backend.connected() and await ref.has_ended():
                self.actors.pop(actor, None)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def stop(self, graphs: Iterable[Runner], actors: Iterable[ActorRef]) -> None:
        """Close graphs and stop actors, killing those that take too long. It blocks."""
        for runner in graphs:
            self.close_graph(runner)
        service.spawn(stop_or_kill(list(actors))).result()

    def close_graph(self, runner: Runner, here: asyncio.AbstractEventLoop | None = None) -> None:
        self.graphs.pop(runner, None)
        if not runner.closed:
            runner.close(here)


_lock = threading.RLock()
_session: Session | None = None

implicit_options: dict[str, Any] = {}
"""What `init` is given when nothing has called it. The pytest plugin sets them."""


def active_session() -> Session | None:
    return _session


def current_session() -> Session:
    """Give the session, starting one if need be."""
    if _session is None or not _session.backend.connected():
        init(**implicit_options)
    assert _session is not None
    return _session


def init(*, local: bool | None = None, **ray_init_options: Any) -> None:
    """Use the Ray that is initialised; else join `address` or `RAY_ADDRESS`; else start one that listens on loopback.

    With `local=True`, actors run on threads of this process instead. Repeating `init` does nothing, unless its options
    conflict with the first, which raises `RuntimeError`. It blocks, for some seconds if it starts Ray.
    """
    global _session
    options = {name: value for name, value in {"local": local, **ray_init_options}.items() if value is not None}
    with _lock:
        if _session is not None and not _session.backend.connected():
            shutdown()
        if _session is not None:
            _check_repeat(_session.options, options)
            return
        settings.exported()
        service.loop()
        namespace = ray_init_options.get("namespace") or _NAMESPACE
        if local:
            from ._backends.local import LocalBackend

            backend: Backend = LocalBackend(namespace)
        else:
            from ._backends.ray.backend import RayBackend

            backend = RayBackend(ray_init_options, namespace, init)
        Active.backend = backend
        _session = Session(backend, {"local": False, "namespace": namespace, **options})
        atexit.register(shutdown)  # after Ray's own, so that it runs first


def _check_repeat(first: dict[str, Any], again: dict[str, Any]) -> None:
    for name, value in again.items():
        if first.get(name) != value:
            before = f"{name}={first[name]!r}" if name in first else f"no {name}"
            raise RuntimeError(
                f"asyncdag.init was given {name}={value!r}, but it has already run, with {before}. "
                "Call it before the first actor is made, or call asyncdag.shutdown() first."
            )


def shutdown() -> None:
    """Close this process's graphs and stop its actors, detached ones aside. End Ray if `init` started it.

    It blocks. An actor that takes over 5 s to finish its calls and its lifespan is killed.
    """
    global _session
    with _lock:
        session = _session
        if session is None:
            return
        atexit.unregister(shutdown)
        try:
            session.stop(list(session.graphs), list(session.actors.values()) if session.backend.connected() else ())
        finally:
            session.actors.clear()
            for close in session.closers:
                close()
            for endpoint in known_endpoints():
                endpoint.bury(problems.died(endpoint.spec.name, "asyncdag was shut down"))
            forget_endpoints()
            for hub in all_hubs():
                hub.detach()
            service.spawn(service.cancel_all()).result()
            session.backend.close()
            _session = Active.backend = None
            codec.forget_backend()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop, between `init` and `shutdown` unless `init` has been called already."""
    import uvloop

    if _session is not None and _session.backend.connected():
        return uvloop.run(coroutine)
    try:
        init()
        return uvloop.run(coroutine)
    finally:
        with contextlib.suppress(AttributeError, RuntimeError):
            coroutine.close()  # if `init` failed, it never started
        shutdown()


def bury(actor: str, reason: str) -> None:
    for endpoint in known_endpoints(actor):
        endpoint.bury(problems.died(endpoint.spec.name, reason))
    if _session is not None:
        _session.actors.pop(actor, None)


async def stop_actor(ref: ActorRef, drained: Callable[[], None] = lambda: None) -> Payload:
    """Give the failure, if leaving a lifespan failed. It runs on the service loop."""
    try:
        await ref.finish_submitted()  # or this question would overtake them
        failure = await ref.ask(drain, patient=True)
    except Gone as gone:
        bury(ref.id, gone.reason)
        return None
    finally:
        drained()
    bury(ref.id, "it was stopped")
    await ref.terminate()
    return failure


async def stop_or_kill(actors: list[ActorRef]) -> None:
    async def stop(ref: ActorRef, drained: anyio.Event) -> None:
        try:
            with anyio.move_on_after(_STOP_SECONDS):
                if (failure := await stop_actor(ref, drained.set)) is not None:
                    logger.error("Leaving a lifespan failed.", exc_info=unpack_failure(failure))
                return
        except Exception:
            logger.exception("An actor could not be stopped, and is killed.")
        bury(ref.id, f"it was killed, after {_STOP_SECONDS:g} s of waiting for it to stop")
        ref.kill(restart=False)

    # Newest first, since a lifespan is likeliest to need the actors that were there before it.
    deadline = anyio.current_time() + _HEAD_START_SECONDS
    async with anyio.create_task_group() as tasks:
        for ref in reversed(actors):
            drained = anyio.Event()
            tasks.start_soon(stop, ref, drained)
            with anyio.CancelScope(deadline=deadline):
                await drained.wait()
