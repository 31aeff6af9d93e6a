"""`Endpoint`, what this process knows about one actor, and `Callee`, the base class of endpoints and pools."""

from __future__ import annotations

import abc
import concurrent.futures
import secrets
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import ClassVar, Protocol, TypeAlias

import anyio

from ..._interfaces import LATEST, ActorRef, Gone
from ..._plan.specs import ActorSpec
from ..._transport import service
from ..._transport.hub import Dialled, Hub, Reached
from ..._transport.sockets.dialler import Health, Unreachable, dial, dial_once, probe
from ..._weak import WeakTable
from ..._wire.addresses import Address
from ..._wire.failures import Failure
from ..._worker.actor_process import locate
from ..admission import Admission
from ..identity import Identity

_REMEMBERED_LOSSES = 32
"""For how many earlier incarnations `Endpoint.in_flight_at_loss` is kept."""
_REDIAL_SECONDS = _NOTE_SECONDS = 1.0
# How long to wait for Ray's reason for a death, by whether the actor restarts. Ray has a reason in about 12 ms if the
# death is final, and never gives one if it restarts the actor.
_REASON_SECONDS = {False: 2.0, True: 0.04}


class Closable(Protocol):
    def close(self) -> None: ...


class Dependant(Protocol):
    """A deployment, as the endpoints that it uses see it. `Deployment` documents the methods."""

    def incarnation_ended(self, incarnation: str | None) -> None: ...

    def pool_changed(self) -> None: ...

    def executions_on(self, endpoint: Endpoint) -> dict[int, bool]: ...


class Gate(Protocol):
    """A condition that each incarnation of an actor must meet before this process gives it work."""

    async def passes(self, endpoint: Endpoint, incarnation: str) -> bool:
        """Wait a short while for an incarnation to meet the condition, and return whether it has.

        If it never will, mark the endpoint as dead, or the incarnation as ended.
        """


class Callee(abc.ABC):
    """What a handle refers to, and what a node can be bound to: one actor, or a pool."""

    pooled: ClassVar[bool]
    catching_up: concurrent.futures.Future[None] | None = None
    """Set on a new copy of a pool, whose members may be out of date. No replica may be chosen until this is done."""

    def __init__(self, key: Hashable, spec: ActorSpec, serial: str) -> None:
        self.key = key
        """The id of the actor or the pool."""
        self.serial = serial
        """Unique to this object. One actor can have two endpoints with the same `key`, a strong and a weak one, and a
        deployment knows only the one that it was made with."""
        self.alias = str(key)
        """The callee's name in the step ids of calls to it. If a node made it, the name is the same at every
        attempt."""
        self.identity = Identity(spec.name)
        self.spec = spec
        self.executors: dict[Hashable, Closable] = {}
        """The cached executors of direct calls. They are closed when this object is collected."""
        weakref.finalize(self, _close_all, self.executors).atexit = False

    @property
    @abc.abstractmethod
    def replicas(self) -> Sequence[Endpoint]: ...

    @property
    def serving(self) -> Sequence[Endpoint]:
        """The replicas, except for those that are joining or leaving."""
        return self.replicas

    @property
    @abc.abstractmethod
    def failure(self) -> Failure | None:
        """Why the callee cannot take work, now or later. It is `None` if the callee can, or may come to."""

    @property
    def is_vacant(self) -> bool:
        """Whether this is a pool that has no live replica, and whose autoscaler starts one when it is needed."""
        return False

    def note_graph(self, admission: Admission) -> None:
        """Record that a graph uses the callee. A pool's autoscaler counts the executions that the graph holds back."""
        return

    @abc.abstractmethod
    async def started(self) -> Sequence[Endpoint]:
        """Wait until each serving replica is up or dead. Return any that a pool has given up waiting for."""

    async def catch_up(self) -> None:
        """Wait until a new copy of a pool has its current members."""
        if (catching_up := self.catching_up) is not None:
            await service.wait(catching_up)

    def catch_up_now(self) -> None:
        """Like `catch_up`, but by blocking. On one of the library's own threads it returns at once."""
        if (catching_up := self.catching_up) is not None and not service.is_here():
            catching_up.result()

    def numbered(self) -> list[tuple[int | None, Endpoint]]:
        """Return the replicas, each with the number that users see, which is `None` unless this is a pool."""
        return [(None, replica) for replica in self.replicas]

    @property
    def likeness(self) -> Hashable:
        """The value by which handles are hashed. It is the same for any two callees that are alike."""
        return self.key

    def is_like(self, other: Callee) -> bool:
        """Return whether handles to the two callees are equal."""
        return self.key == other.key


Targets: TypeAlias = Sequence[Callee]
"""The actors and pools of one execution, in the order in which `Partition.target` indexes them."""


def check_alive(targets: Targets) -> None:
    """Raise if one of the targets is an actor that is known to be dead."""
    for target in targets:
        if isinstance(target, Endpoint) and target.death is not None:
            raise target.death.error()


def _close_all(executors: dict[Hashable, Closable]) -> None:
    for executor in list(executors.values()):
        executor.close()


class Endpoints:
    """The session's endpoints, by actor.

    A weak `ActorRef` gets an endpoint of its own, so that holding that endpoint does not keep the actor alive.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._table: WeakTable[tuple[str, bool], Endpoint] = WeakTable()

    def of(self, ref: ActorRef) -> Endpoint:
        with self._lock:
            endpoint = self._table.get((ref.id, ref.is_weak))
            if endpoint is None:
                endpoint = self._table[ref.id, ref.is_weak] = Endpoint(ref)
            return endpoint

    def known(self, actor: str) -> list[Endpoint]:
        """Return the endpoints that exist for an actor's id: the strong one, the weak one, both or neither."""
        return [endpoint for weak in (False, True) if (endpoint := self._table.get((actor, weak)))]

    def all(self) -> list[Endpoint]:
        return self._table.snapshot()


class Endpoint(Callee):
    """What this process knows about one actor: where it listens, or why it is dead.

    An endpoint is in one of three states. With an `address`, the actor is believed to be up. With a `death`, it is dead
    for good. With neither, it is starting or restarting, or has not been located yet. All of the process's loops share
    the endpoint, and locating and diagnosis run on the service loop.
    """

    pooled = False

    def __init__(self, ref: ActorRef) -> None:
        super().__init__(ref.id, ref.spec(), secrets.token_hex(8))
        self.ref = ref
        self.address: Address | None = None
        self.last_incarnation = ""
        """The latest incarnation that was located, even if it has since ended."""
        self.in_flight_at_loss: dict[str, dict[int, bool]] = {}
        """For each recent incarnation: the executions that were in flight there when a link to it was last lost, and
        whether each has retries."""
        self.death: Failure | None = None
        self.link_in_doubt = False
        """Whether a link to the actor has been lost for a reason that is not known yet. Pools avoid such a replica."""
        self.busy = 0
        """The actor's load: how many unfinished attempts this process's pools have given it."""
        self.dependants: WeakTable[int, Dependant] = WeakTable()
        """The deployments that use the actor, by port."""
        self._gates: WeakTable[int, Gate] = WeakTable()
        self._lock = threading.RLock()
        self._killed = ""
        """The incarnation that this process has killed for a restart. Its address must not be accepted again."""
        self._locating: concurrent.futures.Future[None] | None = None

    @property
    def replicas(self) -> Sequence[Endpoint]:
        return [self]

    @property
    def failure(self) -> Failure | None:
        return self.death

    async def started(self) -> Sequence[Endpoint]:
        if self.address is None:
            await service.wait(self.locating())
        return ()

    def add_gate(self, gate: Gate) -> Address | None:
        """For as long as `gate` exists, accept no address that it does not pass. Return the address accepted before."""
        with self._lock:
            self._gates[id(gate)] = gate
            return self.address

    def has_outlived(self, address: Address) -> bool:
        """Return whether the incarnation that had this address is known to have ended."""
        current = self.address
        return current is None or current.incarnation != address.incarnation

    def locating(self) -> concurrent.futures.Future[None]:
        """Start to locate the actor if need be, and return a future that is done when it has an address or a death."""
        with self._lock:
            unknown = self.address is None and self.death is None
            if self._locating is None or (self._locating.done() and unknown):
                self._locating = service.start(self._locate())
            return self._locating

    async def _locate(self) -> None:
        while self.address is None and self.death is None:
            try:
                address, final, failure = await self.ref.ask(locate, patient=True)
            except Gone as gone:
                self.mark_dead(await self._death(LATEST, gone.reason))
                return
            if failure is not None:
                self.mark_dead(Failure.died_of(self.spec.name, failure))
            elif final:
                self.mark_dead(Failure.died(self.spec.name, await self._why_ended(LATEST) or "it was stopped"))
            elif address is not None and address.incarnation != self._killed:
                await self._accept(address)
            else:
                await anyio.sleep(0.01)  # The old incarnation answered, just before it ended.

    async def _accept(self, address: Address) -> None:
        """Take the actor to be up at this address, provided that every gate passes its incarnation."""
        passed: list[Gate] = []
        while True:
            with self._lock:
                if (gate := next((gate for gate in self._gates.snapshot() if gate not in passed), None)) is None:
                    if self.death is None:
                        self.address, self.last_incarnation, self.link_in_doubt = address, address.incarnation, False
                    return
            if not await gate.passes(self, address.incarnation):
                return
            passed.append(gate)

    async def _why_ended(self, incarnation: str) -> str:
        """Return the note in which a mesh's incarnation recorded why it was ending, or else an empty string."""
        if self.spec.ranks:
            with anyio.move_on_after(_NOTE_SECONDS):
                return await service.blocking(self.ref.read_note, incarnation)
        return ""

    async def _death(self, incarnation: str, reason: str) -> Failure:
        if self.spec.ranks:  # If any other rank had ended, rank 0 would have left a note.
            reason = await self._why_ended(incarnation) or f"rank 0 is gone{reason and ': '}{reason}"
        return Failure.died(self.spec.name, reason)

    def mark_dead(self, death: Failure) -> None:
        """Record that the actor is dead for good, and retire the deployments that use it."""
        self.death = self.death or death
        self._retire(None)

    def went_down(self, incarnation: str) -> None:
        """Record that an incarnation has ended, retire the deployments that use it, and look for the next one."""
        self._retire(incarnation)
        self.locating()

    async def check_alive(self) -> None:
        """Ask the backend whether the actor is dead for good. This finds a death that no lost link has revealed."""
        if (address := self.address) is not None and await self.ref.has_ended():
            self.went_down(address.incarnation)

    def killed_for_restart(self) -> None:
        """Record that this process has killed the current incarnation."""
        if (address := self.address) is not None:
            self._killed = address.incarnation
            self.went_down(address.incarnation)

    def _retire(self, incarnation: str | None) -> None:
        with self._lock:
            if self.address is not None and incarnation in (None, self.address.incarnation):
                self.address = None
        for dependant in self.dependants.snapshot():
            dependant.incarnation_ended(incarnation)

    def note_loss(self, incarnation: str) -> None:
        """After a lost link: record the executions in flight on the actor, since one of them may have killed it."""
        if incarnation in self.in_flight_at_loss and (
            self.link_in_doubt or self.last_incarnation != incarnation or self.address is None
        ):
            return  # Another deployment has reported the same loss.
        there: dict[int, bool] = {}
        for dependant in self.dependants.snapshot():
            there |= dependant.executions_on(self)
        earlier = list(self.in_flight_at_loss.items())[-_REMEMBERED_LOSSES:]
        self.in_flight_at_loss = {**dict(earlier), incarnation: there}

    def left_a_pool(self) -> None:
        for dependant in self.dependants.snapshot():
            dependant.pool_changed()

    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        """Call `reached` with a link from `hub` to one of the actor's loops, or with the reason that there is none.

        An existing link is passed at once. Otherwise the actor is dialled, as soon as it has started or restarted.
        """

        async def connect() -> Dialled:
            return await self._connect(group, hub.name)

        address = self.address
        if address is not None and (link := hub.dialled.get((address.incarnation, group))):
            reached(link)
        else:
            hub.connect(self.ref.id, group, connect, reached)

    async def _connect(self, group: str | None, name: str) -> Dialled:
        while (address := self.address) is None or self.death is not None:
            if self.death is not None:
                return self.death
            await service.wait(self.locating())
        try:
            connection = await dial(address, group, name)
        except Gone:
            self.went_down(address.incarnation)
            return Failure.died(self.spec.name)
        except Unreachable as error:
            return Failure.unreachable(self.spec.name, str(error))
        self.link_in_doubt = False
        return address, connection

    async def diagnose(self, address: Address) -> Failure:
        """Return why a link to this address was lost: a death, or only a broken link. This runs on the service loop."""
        name = self.spec.name
        if self.death is None and address.incarnation != self._killed and await self._is_alive(address):
            return Failure.link_lost(name)
        self.went_down(address.incarnation)
        self.link_in_doubt = False  # The lost link may have been to an incarnation that has been replaced already.
        with anyio.move_on_after(_REASON_SECONDS[self.spec.restarts]):
            await service.wait(self.locating())
        if self.death is not None:
            return self.death
        if self.address is not None and self.address.incarnation == address.incarnation:
            return Failure.link_lost(name)
        reason = "its process has ended, and may be restarted" if self.spec.restarts else ""
        return await self._death(address.incarnation, reason)

    async def _is_alive(self, address: Address) -> bool:
        """Dial an address again, and return whether its incarnation may be alive. Being slow to answer is no death."""
        try:
            with anyio.fail_after(_REDIAL_SECONDS):
                (await dial_once(address, None, "")).close()
        except TimeoutError:
            if await probe(address, thorough=False) is Health.DEAD:
                return False
            service.start(self._clear_doubt(address))
            return True
        except OSError:
            return False
        self.link_in_doubt = False
        return True

    async def _clear_doubt(self, address: Address) -> None:
        """Wait for a slow actor to answer a dial, and then clear `link_in_doubt`.

        Pools avoid a replica whose link is in doubt, so nothing else would find out that it answers again.
        """
        try:
            (await dial(address, None, "")).close()
        except Gone:
            self.went_down(address.incarnation)
        except Unreachable:
            pass  # Give it another chance, which risks one attempt.
        self.link_in_doubt = False
