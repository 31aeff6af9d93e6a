"""`Keeper`, which starts the hosts of some keyed actors, and keeps them alive for as long as this process wants
them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import secrets
from collections.abc import Iterator, Mapping

from .._api.handles import handle_for
from .._api.inventory import mark_dead, stop_or_kill
from .._engine.deployments.endpoint import Endpoint, Endpoints
from .._interfaces import ActorConfig, ActorRef, Gone
from .._parts import parts
from .._transport import service, settings
from .._wire.failures import Failure, unsendable
from .._wire.values import capture
from .directory import control
from .host import CLOSING_SECONDS, HEARTBEAT_SECONDS, HostActor, Recipe
from .protocol import NAMESPACE


class Keeper:
    """Attends to each host in a task on the service loop, so that a blocked loop of the user's loses no host."""

    def __init__(self, recipe: Recipe, options: Mapping[str, object]) -> None:
        self.directory = recipe.directory
        self.heard: set[int] = set()
        """The hosts that have answered a heartbeat."""
        self._id = secrets.token_hex(8)
        self._options = {**options, "namespace": NAMESPACE, "get_if_exists": True, "lifetime": "detached"}
        self._recipe = recipe
        self._reserved: list[int] = []
        """The number of hosts that each resize in progress is about to store."""
        self._refs: dict[int, ActorRef] = {}
        self._prompts: dict[int | None, asyncio.Event] = {}
        """For each task: an event that cuts its pause short. `None` is the task that starts the others."""
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.directory.keepers.add(self)
        self.directory.is_closed = False
        self._main = service.start(self._keep())

    @property
    def is_closed(self) -> bool:
        return self._main.done()

    @property
    def wanted(self) -> int:
        """How many hosts are to run. Those that the layout has no place for yet are *spare*."""
        return max([*self._reserved, self.directory.layout.hosts])

    @contextlib.contextmanager
    def reserving(self, hosts: int) -> Iterator[None]:
        """Start as many spare hosts as are needed to make `hosts`. Afterwards, stop those that are still spare."""
        self._reserved.append(hosts)
        self.prompt()
        try:
            yield
        finally:
            self._reserved.remove(hosts)
            self.prompt()

    def prompt(self) -> None:
        """Act on a new layout at once. Any thread may call this."""
        for event in list(self._prompts.values()):
            service.post(service.loop(), event.set)

    async def aclose(self) -> None:
        """Leave the hosts, and wait for the end of those that no other keeper wants."""
        self._main.cancel()
        await service.wait(self._ended)

    async def _keep(self) -> None:
        """Run until cancelled, which `shutdown` does too."""
        directory = self.directory
        attending: dict[int, asyncio.Task[None]] = {}
        spare = range(0)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    wanted = self.wanted
                    for number in spare:
                        if number >= wanted:
                            attending[number] = tasks.create_task(self._dismiss(number, attending[number]))
                    spare = range(directory.layout.hosts, wanted)
                    for number in range(wanted):
                        if number not in attending or attending[number].done():
                            attending[number] = tasks.create_task(self._attend(number))
                    await self._pause(None)
        finally:
            directory.keepers.discard(self)
            directory.is_closed = not directory.keepers
            directory.failures.clear()
            try:
                await service.blocking(lambda: None)  # A host may have been on the point of starting.
                await asyncio.gather(*map(self._leave, self._refs.values()))
            finally:
                self._ended.set_result(None)

    async def _pause(self, key: int | None) -> None:
        prompted = self._prompts.setdefault(key, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await prompted.wait()
        prompted.clear()

    async def _attend(self, number: int) -> None:
        """Keep one host running, for as long as it is wanted."""
        directory, dead_actor = self.directory, ""
        while number < self.wanted and directory.backend.connected():
            try:
                endpoint, is_new = await service.blocking(self._spawn, number)
            except Exception as error:
                directory.failures[number] = Failure.raised(error, f"asyncdag, starting {directory.identity.name}")
                await self._pause(number)
                continue
            await endpoint.started()
            if endpoint.death is None:
                directory.hosts[number] = endpoint
                directory.failures.pop(number, None)
                await self._send_heartbeats(number, endpoint.ref, dead_actor)
            elif is_new or endpoint.death.exception:
                directory.failures[number] = endpoint.death
                await stop_or_kill([endpoint.ref])
                await self._pause(number)
                continue
            await stop_or_kill([endpoint.ref])  # This returns once the host's name is free.
            dead_actor = self._refs.pop(number).id
        directory.failures.pop(number, None)

    async def _dismiss(self, number: int, attending: asyncio.Task[None]) -> None:
        """Stop a spare host whose resize has been given up. The host may still be waiting for room."""
        attending.cancel()
        await asyncio.wait([attending])
        await service.blocking(lambda: None)  # The host may have been on the point of starting.
        self.directory.failures.pop(number, None)
        if number in self._refs:
            await stop_or_kill([self._refs[number]])
            del self._refs[number]
        self.prompt()

    def _spawn(self, number: int) -> tuple[Endpoint, bool]:
        """Find a host or else start it, and also return whether it is new. This blocks."""
        identity, layout = self.directory.identity, self.directory.layout
        spare_at = layout.generation if number >= layout.hosts else 0
        try:
            recipe = capture((HostActor, (self._recipe._replace(spare_at=spare_at), number), {}))
        except Exception as error:
            raise unsendable(f"The class {identity.spec.name}", error) from error
        config = ActorConfig(identity.spec, recipe, settings.exported(), handle_for)
        ref = self.directory.backend.spawn(config, {**self._options, "name": identity.host_name(number)})
        if ref.is_weak and (difference := identity.spec.difference(ref.spec())):
            raise ValueError(
                f"The keyed actors {identity.name} are running with another class: {difference}. Choose another name, "
                "or close them in every process first."
            )
        self._refs[number] = weak = ref.weak()
        return parts[Endpoints].of(weak), not ref.is_weak

    async def _send_heartbeats(self, number: int, ref: ActorRef, dead_actor: str) -> None:
        """Return once the host is dead for good, or is ready to exit."""
        directory = self.directory
        try:
            while layout := await ref.ask(control, "heartbeat", self._id, directory.layout, dead_actor, patient=True):
                self.heard.add(number)
                if layout > directory.layout:
                    directory.learn(layout)
                    self.prompt()
                await self._pause(number)
        except Gone as gone:
            mark_dead(ref.id, gone.reason)
        finally:
            self.heard.discard(number)

    async def _leave(self, ref: ActorRef) -> None:
        """If the host does not answer, it is left to notice by itself that the heartbeats have stopped."""
        with contextlib.suppress(Gone, TimeoutError):
            async with asyncio.timeout(3 * CLOSING_SECONDS):
                is_wanted = await ref.ask(control, "leave", self._id, patient=True) is False
            if not is_wanted:
                await stop_or_kill([ref])
