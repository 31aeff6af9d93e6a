"""`RayRef`, the reference through which a process makes Ray calls to an actor's `Shell`."""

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
from ray.exceptions import ActorUnavailableError, RayTaskError, UnserializableException

from ..._interfaces import ActorRef, Gone, RemoteCall
from ..._parts import ProcessPart, parts
from ..._plan.specs import ActorSpec
from ..._transport import service
from ..._wire.addresses import Address
from . import cluster, private
from .callers import Caller, CallPosition
from .connections import RayConnection, connection
from .deaths import DEATH_ERRORS, raise_when_group_removed, reason
from .placement import Reservations, describe_need
from .submissions import Submissions

T = TypeVar("T")

_RESTART_POLL_SECONDS = 0.02

CONTROL_GROUP = "_asyncdag"
"""The concurrency group that serves the library's own Ray calls, even while the user's loops are blocked."""


class ControlCalls(ProcessPart):
    """The control calls that this process is waiting on. `Shell._stop_when_dropped` looks for long-lived ones."""

    def __init__(self) -> None:
        self.open: set[object] = set()


async def _nothing(process: object) -> None:
    """Do nothing. `RayRef.has_ended` sends this as a control call, only to make Ray track the actor's state."""
    pass


async def _call_through_restarts(handle: ActorHandle, call: Callable[..., ray.ObjectRef]) -> Any:
    """Repeat `call(max_task_retries=...)` until the actor answers, or has died permanently.

    Ray's own retries would make each restart slower. They back off for up to 5 s and print a warning each time, and a
    call that was sent to the old process takes 1.5 s to fail. So this function polls the actor's state, and sends a new
    call as soon as a restart has finished.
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
        except DEATH_ERRORS:
            # Let Ray decide: with unlimited retries, the call fails at once if the death is permanent.
            return await call(max_task_retries=-1)
        finally:
            answer.cancel()
            del answer  # Break a reference cycle: the future may hold an exception whose traceback holds this frame.
        while private.is_restarting(handle):
            parts[cluster.RoomWatch].follow(private.actor_id(handle))
            await asyncio.sleep(_RESTART_POLL_SECONDS)


async def _call_patiently(handle: ActorHandle, call: Callable[..., ray.ObjectRef]) -> Any:
    """Make a call that waits through restarts, but fails if the actor's placement group is removed."""
    tasks = [
        asyncio.create_task(work) for work in (_call_through_restarts(handle, call), raise_when_group_removed(handle))
    ]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        ended = asyncio.gather(*tasks, return_exceptions=True)
        try:
            await ended
        finally:
            # Break a reference cycle: the tasks may hold an exception whose traceback holds this frame.
            del task, tasks, ended


class RayRef(ActorRef):
    """A reference to an asyncdag actor on Ray, which wraps the Ray handle of the actor's `Shell`.

    A reference remembers the connection to Ray in which it was made. Once that connection has ended, calls raise
    `Gone`.
    """

    def __init__(self, handle: ActorHandle, made_in: RayConnection | None = None) -> None:
        self._handle = handle
        self._connection = made_in or connection()
        self.recipe: object = None
        """The constructor's payload and references, which the creator keeps alive here for Ray to use in a restart."""
        self.id = private.actor_id(handle)
        self.is_weak = private.is_weak(handle)

    def __reduce__(self) -> tuple[object, ...]:
        self.is_shared = True
        return RayRef, (self._handle,)

    def spec(self) -> ActorSpec:
        """Read the spec from the signature of the shell's `describe` method, which needs no call to the actor."""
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
        """Submit a Ray call to the `Shell` method named `method`, in the control group."""
        if connection() != self._connection:  # Ray would start a new cluster, or look for the actor in another one.
            raise Gone("Ray has been shut down")
        return getattr(self._handle, method).options(concurrency_group=CONTROL_GROUP, **options).remote(*args)

    async def ask(self, function: Callable[..., Awaitable[T]], *args: object, patient: bool = False) -> T:
        call = functools.partial(self._call, "ask", function, args)
        try:
            parts[ControlCalls].open.add(call)
            answer: T = await (_call_patiently(self._handle, call) if patient else call(max_task_retries=0))
        except RayTaskError:
            raise
        # If a reference that was passed to `__init__` has failed, the cause of the death is a user's exception. Ray
        # raises `UnserializableException` if it cannot unpickle that.
        except (*DEATH_ERRORS, UnserializableException) as error:
            raise Gone(reason(error)) from None
        finally:
            parts[ControlCalls].open.discard(call)
        return answer

    def submit(self, call: RemoteCall) -> ray.ObjectRef:
        def send(position: CallPosition | None) -> ray.ObjectRef:
            # Ray resolves references that are top-level arguments, and passes their values to `Shell.call`.
            return self._call("call", call.function, call.args, position, *call.references, name=call.name)

        if call.is_ordered and self._connection is not None:
            return parts[Submissions].add_in_order(send, self, Caller(self._connection, call.group))
        return parts[Submissions].add(send(None), self.id, self._connection)

    async def finish_submitted(self) -> None:
        submissions = parts[Submissions]
        refs = submissions.unfinished(self.id)
        while refs := refs & submissions.unfinished(self.id):
            await asyncio.sleep(_RESTART_POLL_SECONDS)
            submissions.prune()

    async def has_ended(self) -> bool:
        # Make a call only if Ray is not yet tracking the actor's state. Calling every time could make Ray restart a
        # dropped actor, in order to reconstruct the calls' results.
        if private.is_dead(self._handle) is None:
            with contextlib.suppress(Gone):
                await self.ask(_nothing)
        return bool(private.is_dead(self._handle))

    async def restarts(self) -> int:
        return await private.restarts(self.id)

    async def terminate(self) -> None:
        with contextlib.suppress(*DEATH_ERRORS, Gone):
            await self._call("exit", max_task_retries=0)
        # The actor has exited, but only `ray.kill` waits until Ray has freed the actor's name.
        await service.blocking(self.kill, False)

    def kill(self, restart: bool) -> None:
        if connection() == self._connection:
            if not restart:  # Do this first, since the actor may be killing itself.
                cluster.withdraw_address(self.id)
            ray.kill(self._handle, no_restart=not restart)
            if not restart:
                parts[Reservations].release(self.id)

    def leave_note(self, incarnation: str, text: str) -> None:
        private.put_for_job(f"note {self.id} {incarnation}", text.encode(errors="backslashreplace"), self.id)

    def read_note(self, incarnation: str) -> str:
        connected = connection() == self._connection
        return ((connected and private.get_for_job(f"note {self.id} {incarnation}", self.id)) or b"").decode()

    def advertise(self, address: Address) -> None:
        cluster.store_address(self.id, address)

    async def why_unplaced(self) -> str:
        group = await private.placement_group(self._handle) if connection() == self._connection else None
        return await service.blocking(describe_need, group) if group else ""
