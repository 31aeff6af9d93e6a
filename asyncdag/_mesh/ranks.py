"""One rank's own life: its environment, its process group, the user's object, and its part in each call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVarTuple, cast

from .._actor.nodes import BoundNode
from .._actor.packing import Pack
from .._actor.processes import ActorProcess
from .._actor.ranks import Rank
from .._caller.handles.handles import handle_for
from .._codec.failures import Failure
from .._codec.payloads import LARGE, Payload, size_of
from .._codec.values import encode, restore
from .._errors import Error
from .._graph.plans import RankSite
from .._graph.ranks import rank_name
from .._interfaces import ActorRef, Backend, Gone
from .._parts import ProcessPart, parts
from .._transport import service
from . import groups
from .environments import Environment, Host

Ts = TypeVarTuple("Ts")


@dataclass(frozen=True)
class MeshInfo:
    """What `current_mesh()` tells a rank about itself."""

    rank: int
    size: int


_MESH: ContextVar[MeshInfo] = ContextVar("asyncdag.mesh")


class _OwnRank(ProcessPart):
    """For the threads that a rank starts, if it has a process to itself."""

    info: MeshInfo | None = None


def current_mesh() -> MeshInfo:
    """Return the rank that this code runs on, and the size of its mesh. It works in `__init__` too."""
    if (info := _MESH.get(parts[_OwnRank].info)) is None:
        raise RuntimeError("asyncdag.current_mesh() works only in a rank of a mesh. Start one with asyncdag.mesh(...).")
    return info


class MeshConfig(NamedTuple):
    recipe: Payload
    """The user's class, and the arguments of its `__init__`."""
    process_group: str | None


class LeaderEvents(Protocol):
    """What a rank tells rank 0. Any thread may call these."""

    def hear_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None: ...

    def hear_exit(self, rank: int) -> None: ...


class RankLife(Rank):
    """What rank 0 and the others have in common."""

    process: ActorProcess
    leader: ActorRef
    """A weak reference to rank 0."""
    leader_events: LeaderEvents

    def __init__(self, config: MeshConfig, number: int) -> None:
        self.config = config
        self.number = number

    def attach(self, process: ActorProcess) -> None:
        self.process = process

    def __repr__(self) -> str:
        return rank_name(self.process.spec.name, self.number)

    def host(self) -> Host:
        return Host(parts[Backend].node, parts[Backend].gpus())

    def _exit(self) -> None:
        """In place of leaving its lifespan, which would break the others' collectives before rank 0 knew why."""
        self.leader_events.hear_exit(self.number)

    @contextlib.asynccontextmanager
    async def serving(self, environment: Environment, reserved: socket.socket | None) -> AsyncIterator[None]:
        """Make the user's object, and be in its lifespan."""
        backend, actor, kind = parts[Backend], self.process.loops[None].resources.actor, self.config.process_group
        _MESH.set(info := MeshInfo(self.number, self.process.spec.ranks))
        actor.handle, actor.exit = functools.cache(lambda: handle_for(self.leader)), self._exit
        if not backend.is_one_process:  # or the ranks would overwrite each other's
            parts[_OwnRank].info = info
            os.environ.update(environment.variables)
            groups.prefer_interface(backend.ip)
        if kind is not None:
            groups.join(kind, environment, reserved)
        actor.instance = instance = _instantiate(self.config.recipe)
        self.config = self.config._replace(recipe=None)
        async with instance.lifespan(None):
            del instance
            yield
        actor.instance = None
        # Not after a failure, when it would make the other ranks raise too, and perhaps be heard first.
        if kind is not None:
            groups.leave()

    def adapt(self, node: BoundNode) -> None:
        assert node.site.rank is not None
        node.quick_seconds = 0.0  # it may wait in a collective for a rank whose message has yet to be written
        if node.site.rank.only_held or node.site.rank.stored:
            node.pack = functools.partial(_pack, node.pack, node.site.rank)

    def report(self, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        if not self.process.stopped.done():
            self.leader_events.hear_failure(self.number, deployment, attempt_id, failure)


def _instantiate(recipe: Payload) -> Any:
    cls, args, kwargs = restore(recipe)
    return cls(*args, **kwargs)


def _pack(pack: Pack, site: RankSite, result: object) -> list[Payload]:
    try:
        (payload,) = pack(result)
    except Error as error:
        if not site.only_held:
            raise
        return [encode(_Unsendable(str(error)))]
    return [encode(parts[Backend].store(payload)) if site.stored and size_of(payload) >= LARGE else payload]


class _Unsendable:
    """Raises where it is unpickled."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __reduce__(self) -> tuple[Callable[[str], NoReturn], tuple[str]]:
        return _refuse, (self._why,)


def _refuse(why: str) -> NoReturn:
    raise Error(why)


class _FarLeader:
    """Reaches rank 0 through the backend, as its loop may be blocked."""

    def __init__(self, ref: ActorRef) -> None:
        self._ref = ref

    def hear_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        service.start(self._tell(_hear_failure, rank, deployment, attempt_id, failure))

    def hear_exit(self, rank: int) -> None:
        service.start(self._tell(_hear_exit, rank))

    async def _tell(self, event: Callable[[ActorProcess, *Ts], Awaitable[None]], *args: *Ts) -> None:
        with contextlib.suppress(Gone):
            await self._ref.ask(event, *args)


async def _hear_failure(
    process: ActorProcess, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None
) -> None:
    cast(RankLife, process.rank).leader_events.hear_failure(rank, deployment, attempt_id, failure)


async def _hear_exit(process: ActorProcess, rank: int) -> None:
    cast(RankLife, process.rank).leader_events.hear_exit(rank)


class Follower(RankLife):
    """A rank other than rank 0, which has started it and is its only caller."""

    def __init__(self, config: MeshConfig, number: int, leader: ActorRef) -> None:
        super().__init__(config, number)
        self.leader, self.leader_events = leader, _FarLeader(leader)
        self.environment: concurrent.futures.Future[Environment] = concurrent.futures.Future()

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        async with self.serving(await service.wait(self.environment), None):
            yield
