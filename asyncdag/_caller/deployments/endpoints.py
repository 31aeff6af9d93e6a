"""What this process knows of one actor: where it listens, or why it does not."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import anyio

from ..._actor.processes import locate
from ..._graph.specs import ActorSpec
from ..._interfaces import ActorRef, Address, Gone
from ..._transport import service
from ..._transport.connections import Connection
from ..._transport.dialling import Health, Unreachable, dial, dial_once, probe
from ..._transport.hubs import Hub, Reached
from . import problems
from .problems import Problem

if TYPE_CHECKING:
    from ..executions.executors import Runner
    from .deployments import Wiring

_REDIAL_SECONDS = 1.0
# How long to wait for Ray's reason. It has one in some 12 ms if the death is final, and never if it restarts the actor.
_REASON_SECONDS = {False: 2.0, True: 0.04}

_lock = threading.RLock()
_endpoints: weakref.WeakValueDictionary[tuple[str, bool], Endpoint] = weakref.WeakValueDictionary()


class Unavailable(Exception):
    """No link could be made, for this reason."""

    def __init__(self, problem: Problem, *, passing: bool = False) -> None:
        super().__init__(problem.message)
        self.problem = problem
        self.passing = passing
        """Whether to try again, since the actor may be restarted."""


def endpoint_for(ref: ActorRef) -> Endpoint:
    # A weak reference has an endpoint of its own, so that holding it does not keep the actor alive.
    with _lock:
        endpoint = _endpoints.get((ref.id, ref.is_weak))
        if endpoint is None:
            endpoint = _endpoints[ref.id, ref.is_weak] = Endpoint(ref)
        return endpoint


def known_endpoints(actor: str | None = None) -> list[Endpoint]:
    with _lock:
        if actor is None:
            return list(_endpoints.values())
        return [endpoint for weak in (False, True) if (endpoint := _endpoints.get((actor, weak)))]


def forget_endpoints() -> None:
    """A later session may find an actor that outlived this one."""
    with _lock:
        _endpoints.clear()


def close_runners(runners: dict[Any, Runner]) -> None:
    for runner in list(runners.values()):
        runner.close()


class Endpoint:
    pooled = False

    def __init__(self, ref: ActorRef) -> None:
        self.ref = ref
        self.key: Hashable = ref.id
        self.spec: ActorSpec = ref.spec()
        self.address: Address | None = None
        self.death: Problem | None = None
        self.suspect = False
        """Whether a link to it has been lost, for a reason that is not known yet."""
        self.busy = 0
        """How many attempts of this process a pool has given it."""
        self.wirings: dict[Wiring, None] = {}
        self.runners: dict[Any, Runner] = {}
        """Those of direct calls."""
        self._killed = ""
        self._locating: concurrent.futures.Future[None] | None = None
        weakref.finalize(self, close_runners, self.runners).atexit = False

    @property
    def replicas(self) -> list[Endpoint]:
        return [self]

    def pick(self, previous: Endpoint | None) -> Endpoint:
        return self

    def locating(self) -> concurrent.futures.Future[None]:
        """Give a future for when the actor has an address or a death."""
        with _lock:
            unknown = self.address is None and self.death is None
            if self._locating is None or (self._locating.done() and unknown):
                self._locating = service.spawn(self._locate())
            return self._locating

    async def _locate(self) -> None:
        while self.address is None and self.death is None:
            try:
                address, final, failure = await self.ref.ask(locate, patient=True)
            except Gone as gone:
                self.bury(problems.died(self.spec.name, gone.reason))
                return
            if failure is not None:
                self.bury(problems.failed(self.spec.name, failure))
            elif final:
                self.bury(problems.died(self.spec.name, "it was stopped"))
            elif address is not None and address.life != self._killed:
                self.address, self.suspect = address, False
            else:
                await anyio.sleep(0.01)  # the old life answered, in its last moments

    def bury(self, death: Problem) -> None:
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
        with _lock:
            if self.address is not None and life in (None, self.address.life):
                self.address = None
        for wiring in list(self.wirings):
            if life is None or life in wiring.lives:
                wiring.retire()

    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        """Get a loop's link to one of the actor's loops, waiting for the actor to start or restart."""

        async def connect() -> tuple[Address, Connection]:
            return await self._connect(group, hub.name)

        address = self.address
        if address is not None and (link := hub.dialled.get((address.life, group))):
            reached(link)
        else:
            hub.connect(self.ref.id, group, connect, reached)

    async def _connect(self, group: str | None, name: str) -> tuple[Address, Connection]:
        while (address := self.address) is None or self.death is not None:
            if self.death is not None:
                raise Unavailable(self.death)
            await service.wait(self.locating())
        try:
            connection = await dial(address, group, name)
        except Gone:
            self.went_down(address.life)
            raise Unavailable(problems.died(self.spec.name, ""), passing=True) from None
        except Unreachable as error:
            raise Unavailable(problems.unreachable(self.spec.name, str(error))) from None
        self.suspect = False
        return address, connection

    async def diagnose(self, address: Address) -> Problem:
        """Find out why a link to this address was lost. It runs on the service loop."""
        name = self.spec.name
        if self.death is None and address.life != self._killed and await self._lives(address):
            return problems.lost(name)
        self.went_down(address.life)
        self.suspect = False  # the news may be of a life that has been replaced already
        with anyio.move_on_after(_REASON_SECONDS[self.spec.restarts]):
            await service.wait(self.locating())
        if self.death is not None:
            return self.death
        if self.address is not None and self.address.life == address.life:
            return problems.lost(name)
        return problems.died(name, "its process has ended, and may be restarted" if self.spec.restarts else "")

    async def _lives(self, address: Address) -> bool:
        try:
            with anyio.fail_after(_REDIAL_SECONDS):
                (await dial_once(address, None, "")).close()
        except TimeoutError:
            if await probe(address, thorough=False) is Health.DEAD:
                return False
            service.spawn(self._acquit(address))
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
