"""References to Ray actors that run a shell."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import ray
import ray.cloudpickle
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayTaskError

from ..._codec.payloads import Payload
from ..._graph.specs import ActorSpec
from ..._interfaces import ActorRef, Gone
from ..._parts import ProcessPart, parts
from ..._transport import service
from . import private
from .deaths import DEATHS, raise_when_placeless, reason
from .placement import Reservations, describe_need

T = TypeVar("T")

_RESTART_POLL_SECONDS = 0.02

CONTROL = "_asyncdag"
"""The concurrency group that answers the library's own questions, whatever users' loops are doing."""


def connection() -> tuple[str, str] | None:
    """Return a name for this process's connection to Ray. A driver's id alone is the same in every new cluster."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


class _Submitted(ProcessPart):
    """This process's unfinished `.remote()` calls."""

    def __init__(self) -> None:
        self.calls: dict[ray.ObjectRef, tuple[str, tuple[str, str] | None]] = {}
        """For each: its actor, and the connection that it was made in."""
        self._orphans: list[ray.ObjectRef] = []
        """Freeing one while Ray is shutting down would end the process, so they wait for its next start."""
        service.tickers().add(self.prune)

    def prune(self) -> None:
        known = self.calls.copy()
        now = connection() if known else None
        self._orphans = [*self._orphans, *known] if now is None else []
        refs = [ref for ref, (_, made_in) in known.items() if made_in == now]
        unfinished = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1] if refs else ()
        for ref in known.keys() - unfinished:
            del self.calls[ref]


async def _nothing(process: object) -> None:
    pass


async def _through_restarts(handle: ActorHandle, call: Callable[..., ray.ObjectRef]) -> Any:
    """Repeat `call(max_task_retries=...)` until the actor answers, or has died for good.

    Ray's own retries back off for up to 5 s and print a warning each, and a call that was sent to the old process takes
    1.5 s to fail. Either would add to the time of a restart.
    """
    while True:
        answer = asyncio.wrap_future(call(max_task_retries=0).future())
        try:
            while not answer.done() and not private.is_restarting(handle):
                await asyncio.wait([answer], timeout=_RESTART_POLL_SECONDS)
            if answer.done():
                return answer.result()
        except RayTaskError:
            raise
        except ActorUnavailableError:
            await asyncio.sleep(_RESTART_POLL_SECONDS)
        except DEATHS:
            return await call(max_task_retries=-1)  # it fails at once if the death is final
        finally:
            answer.cancel()
        while private.is_restarting(handle):
            await asyncio.sleep(_RESTART_POLL_SECONDS)


async def _patiently(handle: ActorHandle, call: Callable[..., ray.ObjectRef]) -> Any:
    tasks = [asyncio.create_task(work) for work in (_through_restarts(handle, call), raise_when_placeless(handle))]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class RayRef(ActorRef):
    def __init__(self, handle: ActorHandle, made_in: tuple[str, str] | None = None) -> None:
        self._handle = handle
        self._connection = made_in or connection()
        self.recipe: Payload = None
        """What a restart needs, held by the creator's references for as long as it knows the actor."""
        self.id = private.actor_id(handle)
        self.is_weak = private.is_weak(handle)

    def __reduce__(self) -> tuple[object, ...]:
        self.is_shared = True
        return RayRef, (self._handle,)

    def spec(self) -> ActorSpec:
        for parameter in private.parameters(self._handle, "describe"):
            if parameter.name == "asyncdag_spec":
                spec: ActorSpec = pickle.loads(parameter.default)
                return spec
        name = private.actor_class_name(self._handle)
        raise ValueError(f"That is a plain Ray actor, of class {name}. Use ray.get_actor for it.")

    def weak(self) -> RayRef:
        copy = RayRef(private.weak_copy(self._handle), self._connection)
        copy.recipe = self.recipe
        return copy

    def token(self) -> bytes:
        return bytes(ray.cloudpickle.dumps(private.weak_copy(self._handle)))

    def _call(self, method: str, *args: object, **options: object) -> ray.ObjectRef:
        if connection() != self._connection:  # Ray would start a cluster of its own, or look in another
            raise Gone("Ray has been shut down")
        return getattr(self._handle, method).options(concurrency_group=CONTROL, **options).remote(*args)

    async def ask(self, function: Callable[..., Awaitable[T]], *args: object, patient: bool = False) -> T:
        try:
            call = functools.partial(self._call, "ask", function, args)
            answer: T = await (_patiently(self._handle, call) if patient else call(max_task_retries=0))
        except RayTaskError:
            raise
        except DEATHS as error:
            raise Gone(reason(error)) from None
        return answer

    def submit(self, function: Callable[..., Awaitable[Payload]], *args: object, name: str) -> ray.ObjectRef:
        ref = self._call("call", function, args, name=name)
        parts[_Submitted].calls[ref] = self.id, self._connection
        return ref

    async def finish_submitted(self) -> None:
        submitted = parts[_Submitted]
        refs = {ref for ref, (actor, _) in submitted.calls.copy().items() if actor == self.id}
        while refs := {ref for ref in refs if ref in submitted.calls}:
            await asyncio.sleep(_RESTART_POLL_SECONDS)
            submitted.prune()

    async def has_ended(self) -> bool:
        # Not by a call each time, which could have Ray start a dropped actor again to rebuild its results.
        if private.is_dead(self._handle) is None:
            with contextlib.suppress(Gone):
                await self.ask(_nothing)
        return bool(private.is_dead(self._handle))

    async def terminate(self) -> None:
        with contextlib.suppress(*DEATHS, Gone):
            await self._call("exit", max_task_retries=0)
        await service.blocking(self.kill, False)  # it has exited, but only this waits until Ray has freed its name

    def kill(self, restart: bool) -> None:
        if connection() == self._connection:
            ray.kill(self._handle, no_restart=not restart)
            if not restart:
                parts[Reservations].release(self.id)

    def leave_note(self, life: str, text: str) -> None:
        private.put_for_job(f"note {self.id} {life}", text.encode(errors="backslashreplace"), self.id)

    def read_note(self, life: str) -> str:
        connected = connection() == self._connection
        return ((connected and private.get_for_job(f"note {self.id} {life}", self.id)) or b"").decode()

    async def why_unplaced(self) -> str:
        group = await private.placement_group(self._handle) if connection() == self._connection else None
        return await service.blocking(describe_need, group) if group else ""
