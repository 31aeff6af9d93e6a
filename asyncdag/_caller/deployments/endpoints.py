"""What this process knows of one actor: where it listens, or why it does not."""

from __future__ import annotations

import abc
import concurrent.futures
import secrets
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import ClassVar, Protocol, TypeAlias

import anyio

from ..._actor.processes import locate
from ..._codec.failures import Failure
from ..._graph.specs import ActorSpec
from ..._interfaces import LATEST, ActorRef, Gone
from ..._protocol.addresses import Address
from ..._transport import service
from ..._transport.dialling import Health, Unreachable, dial, dial_once, probe
from ..._transport.hubs import Dialled, Hub, Reached
from ..._weak import WeakTable

_REDIAL_SECONDS = _NOTE_SECONDS = 1.0
# How long to wait for Ray's reason. It has one in some 12 ms if the death is final, and never if it restarts the actor.
_REASON_SECONDS = {False: 2.0, True: 0.04}


class Closable(Protocol):
    def close(self) -> None: ...


class Dependant(Protocol):
    def life_ended(self, life: str | None) -> None: ...

    def pool_changed(self) -> None: ...


class Callee(abc.ABC):
    """An actor or a pool."""

    pooled: ClassVar[bool]
    catching_up: concurrent.futures.Future[None] | None = None
    """A new copy of a pool may be out of date, and must choose no replica until this is done."""

    def __init__(self, key: Hashable, spec: ActorSpec, serial: str) -> None:
        self.key = key
        self.serial = serial
        """Unlike the key, it differs between two endpoints of one actor, of which a deployment knows only one."""
        self.spec = spec
        self.executors: dict[Hashable, Closable] = {}
        """Those of direct calls."""
        weakref.finalize(self, _close_all, self.executors).atexit = False

    @property
    @abc.abstractmethod
    def replicas(self) -> Sequence[Endpoint]: ...

    @property
    def serving(self) -> Sequence[Endpoint]:
        """The replicas, but for those that are joining or leaving."""
        return self.replicas

    async def catch_up(self) -> None:
        if (catching_up := self.catching_up) is not None:
            await service.wait(catching_up)

    def catch_up_now(self) -> None:
        """It may block."""
        if (catching_up := self.catching_up) is not None and not service.is_here():
            catching_up.result()

    def numbered(self) -> list[tuple[int | None, Endpoint]]:
        """Return the replicas, each with its number if this is a pool."""
        return [(None, replica) for replica in self.replicas]

    @property
    def likeness(self) -> Hashable:
        """What handles to it are hashed by."""
        return self.key

    def is_like(self, other: Callee) -> bool:
        return self.key == other.key


Targets: TypeAlias = Sequence[Callee]


def _close_all(executors: dict[Hashable, Closable]) -> None:
    for executor in list(executors.values()):
        executor.close()


class Endpoints:
    """One session's. A weak reference has an endpoint of its own, so that holding it does not keep the actor alive."""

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
        return [endpoint for weak in (False, True) if (endpoint := self._table.get((actor, weak)))]

    def all(self) -> list[Endpoint]:
        return self._table.snapshot()


class Endpoint(Callee):
    pooled = False

    def __init__(self, ref: ActorRef) -> None:
        super().__init__(ref.id, ref.spec(), secrets.token_hex(8))
        self.ref = ref
        self.address: Address | None = None
        self.death: Failure | None = None
        self.suspect = False
        """Whether a link to it has been lost, for a reason that is not known yet."""
        self.busy = 0
        """How many attempts of this process a pool has given it."""
        self.dependants: WeakTable[int, Dependant] = WeakTable()
        self._lock = threading.RLock()
        self._killed = ""
        self._locating: concurrent.futures.Future[None] | None = None

    @property
    def replicas(self) -> Sequence[Endpoint]:
        return [self]

    def has_outlived(self, address: Address) -> bool:
        """Return whether the life that had this address is known to be over."""
        current = self.address
        return current is None or current.life != address.life

    def locating(self) -> concurrent.futures.Future[None]:
        """Return a future for when the actor has an address or a death."""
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
            elif address is not None and address.life != self._killed:
                self.address, self.suspect = address, False
            else:
                await anyio.sleep(0.01)  # the old life answered, in its last moments

    async def _why_ended(self, life: str) -> str:
        """Return the reason for which a life of a mesh has had itself killed, if it has."""
        if self.spec.ranks:
            with anyio.move_on_after(_NOTE_SECONDS):
                return await service.blocking(self.ref.read_note, life)
        return ""

    async def _death(self, life: str, reason: str) -> Failure:
        if self.spec.ranks:  # any other rank's end would have left a note
            reason = await self._why_ended(life) or f"rank 0 is gone{reason and ': '}{reason}"
        return Failure.died(self.spec.name, reason)

    def mark_dead(self, death: Failure) -> None:
        self.death = self.death or death
        self._retire(None)

    def went_down(self, life: str) -> None:
        """Note that a life has ended, and look for the next."""
        self._retire(life)
        self.locating()

    async def check_alive(self) -> None:
        if (address := self.address) is not None and await self.ref.has_ended():
            self.went_down(address.life)

    def killed_for_restart(self) -> None:
        if (address := self.address) is not None:
            self._killed = address.life
            self.went_down(address.life)

    def _retire(self, life: str | None) -> None:
        with self._lock:
            if self.address is not None and life in (None, self.address.life):
                self.address = None
        for dependant in self.dependants.snapshot():
            dependant.life_ended(life)

    def left_a_pool(self) -> None:
        for dependant in self.dependants.snapshot():
            dependant.pool_changed()

    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        """Get a loop's link to one of the actor's loops, waiting for the actor to start or restart."""

        async def connect() -> Dialled:
            return await self._connect(group, hub.name)

        address = self.address
        if address is not None and (link := hub.dialled.get((address.life, group))):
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
            self.went_down(address.life)
            return Failure.died(self.spec.name)
        except Unreachable as error:
            return Failure.unreachable(self.spec.name, str(error))
        self.suspect = False
        return address, connection

    async def diagnose(self, address: Address) -> Failure:
        """Find out why a link to this address was lost. It runs on the service loop."""
        name = self.spec.name
        if self.death is None and address.life != self._killed and await self._lives(address):
            return Failure.link_lost(name)
        self.went_down(address.life)
        self.suspect = False  # the news may be of a life that has been replaced already
        with anyio.move_on_after(_REASON_SECONDS[self.spec.restarts]):
            await service.wait(self.locating())
        if self.death is not None:
            return self.death
        if self.address is not None and self.address.life == address.life:
            return Failure.link_lost(name)
        reason = "its process has ended, and may be restarted" if self.spec.restarts else ""
        return await self._death(address.life, reason)

    async def _lives(self, address: Address) -> bool:
        try:
            with anyio.fail_after(_REDIAL_SECONDS):
                (await dial_once(address, None, "")).close()
        except TimeoutError:
            if await probe(address, thorough=False) is Health.DEAD:
                return False
            service.start(self._acquit(address))
            return True
        except OSError:
            return False
        self.suspect = False
        return True

    async def _acquit(self, address: Address) -> None:
        """Pools pass over a suspect, so nothing else would find out that it answers again."""
        try:
            (await dial(address, None, "")).close()
        except Gone:
            self.went_down(address.life)
        except Unreachable:
            pass  # it gets another chance, at the cost of one attempt
        self.suspect = False
