"""What every rank does: set up its environment and process group, make the user's object, and report its faults.

This module also defines `Follower`, the class of every rank but rank 0, and the public `current_mesh`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVarTuple, cast

from .._api.handles import handle_for
from .._errors import Error
from .._interfaces import ActorRef, Backend, Gone
from .._parts import ProcessPart, parts
from .._plan.batch_member import wrap_batch_methods
from .._plan.plan import RankPartition
from .._plan.ranks import rank_name
from .._runtime.context import OUTSIDE_CALLS
from .._runtime.packer import Pack
from .._runtime.ranks import Rank
from .._transport import service
from .._wire.failures import Failure
from .._wire.payloads import LARGE, Payload, size_of
from .._wire.values import encode, restore
from .._worker.actor_process import ActorProcess
from .._worker.bound_node import BoundNode
from . import torch_group
from .environment import Environment, RankLocation
from .store_port import StorePort

Ts = TypeVarTuple("Ts")


@dataclass(frozen=True)
class MeshInfo:
    """A rank's place in its mesh, as returned by `current_mesh`."""

    rank: int
    """This rank's number, from 0 to `size - 1`."""
    size: int
    """The number of ranks in the mesh."""


_MESH: ContextVar[MeshInfo] = ContextVar("asyncdag.mesh")


class _OwnRank(ProcessPart):
    """The rank that has this process to itself, if any. Threads that a rank starts do not inherit `_MESH`."""

    info: MeshInfo | None = None


def current_mesh() -> MeshInfo:
    """Return the rank that this code runs on, and the size of its mesh.

    This works in a rank's `__init__` and `lifespan`, as well as in its methods.

    Returns:
        A `MeshInfo`, with the attributes `rank` and `size`.

    Raises:
        RuntimeError: The code is not running in a rank of a mesh.

    Example:
        ```python
        import asyncdag


        class Shard(asyncdag.Actor):
            def __init__(self, words):
                mesh = asyncdag.current_mesh()
                self.words = words[mesh.rank :: mesh.size]

            def own_words(self):
                return self.words


        async with asyncdag.mesh(Shard, 2).remote(["ant", "bee", "cat"]) as shards:
            print(await shards.own_words())
        ```

        ```text
        [['ant', 'cat'], ['bee']]
        ```
    """
    if (info := _MESH.get(parts[_OwnRank].info)) is None:
        raise RuntimeError("asyncdag.current_mesh() works only in a rank of a mesh. Start one with asyncdag.mesh(...).")
    return info


class MeshConfig(NamedTuple):
    """The settings that all the ranks of a mesh share."""

    recipe: Payload
    """The user's class, and the arguments of its `__init__`."""
    process_group: str | None


class LeaderEvents(Protocol):
    """What a rank reports to rank 0. Any thread may call these methods."""

    def on_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        """A call has failed on a rank. If `attempt_id` and `failure` are `None`, the rank has lost its partition."""

    def on_exit(self, rank: int) -> None:
        """A rank has called `exit_actor`."""


class RankIncarnation(Rank):
    """Base class of `Leader` and `Follower`: the actor's instance, which makes the user's object in its lifespan."""

    process: ActorProcess
    leader: ActorRef
    """A weak reference to rank 0, which does not keep the mesh alive."""
    leader_events: LeaderEvents

    def __init__(self, config: MeshConfig, number: int) -> None:
        self.config = config
        self.number = number

    def attach(self, process: ActorProcess) -> None:
        self.process = process

    def __repr__(self) -> str:
        return rank_name(self.process.spec.name, self.number)

    def host(self) -> RankLocation:
        return RankLocation(parts[Backend].node, parts[Backend].gpus())

    def _exit(self) -> None:
        """Handle `exit_actor` by telling rank 0, which then ends the whole mesh.

        An ordinary actor would leave its lifespan. Here that would break the other ranks' collectives before rank 0
        knew the reason.
        """
        self.leader_events.on_exit(self.number)

    @contextlib.asynccontextmanager
    async def serving(self, environment: Environment, port: StorePort | None) -> AsyncIterator[None]:
        """Set up the rank, make the user's object, and enter that object's lifespan. Only rank 0 passes a `port`."""
        backend, actor, kind = parts[Backend], self.process.loops[None].resources.actor, self.config.process_group
        _MESH.set(info := MeshInfo(self.number, self.process.spec.ranks))
        actor.handle, actor.exit = functools.cache(lambda: handle_for(self.leader)), self._exit
        actor.id, actor.restarts = self.leader.id, await self.leader.restarts()
        # On the local backend the ranks share one process, and would overwrite each other's settings.
        if not backend.is_one_process:
            parts[_OwnRank].info = info
            os.environ.update(environment.variables)
            torch_group.prefer_interface(backend.ip)
            if port is not None:
                port.confine_stores()
        if kind is not None and port is not None:
            port.first_store = torch_group.join(kind, environment)
        elif kind is not None:
            torch_group.join(kind, environment)
        token = OUTSIDE_CALLS.set((actor, None, "__init__"))
        actor.instance = instance = _instantiate(self.config.recipe)
        OUTSIDE_CALLS.reset(token)
        self.config = self.config._replace(recipe=None)
        async with instance.lifespan(None):
            del instance
            yield
        actor.instance = None
        # An exception deliberately skips this. Leaving the group would make the other ranks raise too, and their
        # errors might be reported ahead of the real one.
        if kind is not None:
            torch_group.leave()

    def adapt(self, node: BoundNode) -> None:
        """Adjust a node that runs this rank's part of a mesh call."""
        assert node.partition.rank is not None
        # Never delay writes until after this node's call. The call may block in a collective, waiting for a rank whose
        # arguments are among the unwritten messages.
        node.quick_seconds = 0.0
        if node.partition.rank.only_held or node.partition.rank.stored:
            node.pack = functools.partial(_pack, node.pack, node.partition.rank)

    def report(self, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        if not self.process.stopped.done():
            self.leader_events.on_failure(self.number, deployment, attempt_id, failure)


def _instantiate(recipe: Payload) -> Any:
    cls, args, kwargs = restore(recipe)
    wrap_batch_methods(cls)
    return cls(*args, **kwargs)


def _pack(pack: Pack, partition: RankPartition, result: object) -> list[Payload]:
    """Pack a rank's result, with two differences from an ordinary node's `pack`.

    If no reader has asked for the result yet, a failure to pickle it is deferred until the result is read. If the
    partition is `stored`, a large result goes to the backend's object store, so that it bypasses rank 0.
    """
    try:
        (payload,) = pack(result)
    except Error as error:
        if not partition.only_held:
            raise
        return [encode(_Unsendable(str(error)))]
    return [encode(parts[Backend].store(payload)) if partition.stored and size_of(payload) >= LARGE else payload]


class _Unsendable:
    """Stands for a result that could not be pickled. Unpickling it raises the error."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __reduce__(self) -> tuple[Callable[[str], NoReturn], tuple[str]]:
        return _refuse, (self._why,)


def _refuse(why: str) -> NoReturn:
    raise Error(why)


class _RemoteLeader:
    """A follower's `LeaderEvents`. It uses control calls, because rank 0's loop may be too blocked to read a link."""

    def __init__(self, ref: ActorRef) -> None:
        self._ref = ref

    def on_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        service.start(self._tell(_on_failure, rank, deployment, attempt_id, failure))

    def on_exit(self, rank: int) -> None:
        service.start(self._tell(_on_exit, rank))

    async def _tell(self, event: Callable[[ActorProcess, *Ts], Awaitable[None]], *args: *Ts) -> None:
        with contextlib.suppress(Gone):
            await self._ref.ask(event, *args)


async def _on_failure(
    process: ActorProcess, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None
) -> None:
    cast(RankIncarnation, process.rank).leader_events.on_failure(rank, deployment, attempt_id, failure)


async def _on_exit(process: ActorProcess, rank: int) -> None:
    cast(RankIncarnation, process.rank).leader_events.on_exit(rank)


class Follower(RankIncarnation):
    """A rank other than rank 0. Rank 0 starts it, and is its only caller."""

    def __init__(self, config: MeshConfig, number: int, leader: ActorRef) -> None:
        super().__init__(config, number)
        self.leader, self.leader_events = leader, _RemoteLeader(leader)
        self.environment: concurrent.futures.Future[Environment] = concurrent.futures.Future()
        """Is resolved by rank 0 once all the ranks have been placed."""

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        async with self.serving(await service.wait(self.environment), None):
            yield
