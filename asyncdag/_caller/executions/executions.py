"""One execution, from its admission, through its attempts, to the end of its scope."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ..._actor.context import CURRENT, OPEN_SCOPE, Request, ScopeName, aside, gather_request, propagated, request_names
from ..._actor.edges import full_outlet, pack
from ..._codec.failures import unsendable
from ..._codec.payloads import own
from ..._codec.values import decode, encode
from ..._graph.retries import Setback, Verdict
from ..._interfaces import Payload
from ..._protocol.messages import CALLER_HOST_PORT, FORGET, HOST_PORT
from ..._transport import service
from ..._transport.links import SocketLink
from ..deployments.attempts import Attempt, read_result
from ..deployments.deployments import Wiring
from ..deployments.endpoints import Endpoint, Unavailable
from ..handles.pools import Pool
from . import scopes
from .scopes import live, new_number

if TYPE_CHECKING:
    from .executors import Runner

Targets: TypeAlias = Sequence[Endpoint | Pool]

_MAX_WIRING_TRIES = 10
"""A wiring that breaks before it has carried anything costs no retry, but that cannot go on for ever."""


class Observer(Protocol):
    """Watches one execution."""

    around: Any
    """See `Details.around`."""

    def end(self, error: BaseException | None) -> None: ...


class Observers:
    start: Callable[[str, str], Observer] | None = None
    """Is given the name of the graph or method, and the execution's id."""
    relay: Callable[[], Callable[[], AbstractContextManager[object]]] | None = None
    """Gives what the actor is to start a `.remote()` call's execution in."""


class Execution:
    # What most executions never change.
    admitted = delivered = False
    attempt: Attempt | None = None
    tries = 0
    chosen: Sequence[Endpoint] = ()
    """The replicas that it is keeping busy."""
    inherited: ScopeName | None = None
    """Its scope, if that is not its own."""
    covered = True
    """Whether its failure breaks its scope's barriers, and its calls to remote objects are remembered."""
    request: Request = ()
    feeds: list[Payload] | None = None
    observer: Observer | None = None
    keepers: dict[tuple[str, str | None] | None, None] | None = None
    """The links to the loops that keep its outputs."""

    def __init__(self, runner: Runner, targets: Targets, args: tuple[Any, ...]) -> None:
        self.runner = runner
        self.targets = targets
        self.args = args
        self.number = self.scope = number = new_number()
        live[number] = False
        activity, opened = CURRENT.get(), OPEN_SCOPE.get()
        self.detailed = runner.trace != 0 or runner.plan.sequential
        if activity is not None or opened is not None or propagated or Observers.start is not None:
            self.inherit(scopes.ambient(), gather_request(activity), covered=bool(opened))

    def inherit(self, scope: ScopeName | None, request: Request, *, covered: bool) -> None:
        self.inherited, self.request = scope, request
        self.covered = covered or scope is None
        if Observers.start is not None and self.observer is None:
            self.observer = Observers.start(self.runner.plan.name, f"{service.PROCESS}-{self.number}")
        self.detailed = self.detailed or bool(scope or request or self.observer)

    # Starting an attempt

    def start_at_once(self) -> Attempt | None:
        """Start the first attempt, unless that takes any waiting."""
        runner = self.runner
        wiring = runner.wirings.get(asyncio.get_running_loop())
        gate = runner.gate
        if wiring is None or not wiring.ready or self.admitted or (wiring.heavy and full_outlet(wiring.feeds)):
            return None
        if gate.free <= 0 or wiring.queued:
            return None
        gate.free -= 1
        self.admitted = True
        return self._launch(wiring)

    async def admit(self) -> None:
        if not self.admitted:
            runner = self.runner
            runner.waiting[self.number] = "admission, as max_in_flight are in flight"
            try:
                await runner.gate.acquire()
            finally:
                del runner.waiting[self.number]
            self.admitted = True

    async def start(self) -> Attempt:
        runner = self.runner
        await self.admit()
        runner.waiting[self.number] = "its actors to start, or to take earlier inputs"
        try:
            if not runner.plan.sequential:
                return self._launch(await self.wire())
            await runner.turnstile.acquire()
            try:
                return self._launch(await self.wire())
            finally:
                runner.turnstile.release()
        finally:
            del runner.waiting[self.number]

    async def wire(self) -> Wiring:
        """Wait for a wiring that can take an attempt now."""
        tries = 0
        while True:
            try:
                wiring = self.runner.wiring_for(self._choose())
                await wiring.wait()
                while wiring.ready and (slow := full_outlet(wiring.feeds)):
                    await slow.wait(self.number)
                if wiring.ready:
                    return wiring
                obstacle = wiring.obstacle
            except Unavailable as unavailable:
                obstacle = unavailable.with_traceback(None)
            if obstacle is not None:
                tries += obstacle.passing
                if tries >= _MAX_WIRING_TRIES or not (obstacle.passing or self._has_other_replicas()):
                    raise obstacle.problem.error()

    def _choose(self) -> Sequence[Endpoint]:
        if not self.runner.pooled:
            return self.targets  # type: ignore[return-value]
        previous: Sequence[Endpoint | None] = self.chosen or [None] * len(self.targets)
        self._release_replicas()
        self.chosen = [target.pick(before) for target, before in zip(self.targets, previous, strict=True)]
        for replica in self.chosen:
            replica.busy += 1
        return self.chosen

    def _release_replicas(self) -> None:
        for replica in self.chosen:
            replica.busy -= 1
        self.chosen = ()

    def _has_other_replicas(self) -> bool:
        """Whether the obstacle is dead replicas alone, and each of their pools has a live one."""
        dead = [target for target, replica in zip(self.targets, self.chosen, strict=False) if replica.death]
        alive = all(any(replica.death is None for replica in target.replicas) for target in dead)
        return bool(dead) and alive and not self.runner.closed

    def capture(self) -> None:
        """Capture the inputs and the request layer now, for attempts that start later."""
        runner = self.runner
        if self.feeds is None:
            self.feeds = [own(payload) for payload in pack(runner.plan.feeds, self.args, runner.inputs_name)]
            if self.request:
                self.request = decode(self._encode(self.request))

    def _launch(self, wiring: Wiring) -> Attempt:
        runner, run = self.runner, self.number
        if runner.policy.retries:
            self.capture()
            if self.tries:
                run = new_number()
        payloads = self.feeds
        if payloads is None:
            payloads = pack(wiring.plan.feeds, self.args, runner.inputs_name)
        details = self._details() if self.detailed else None
        if wiring.plan.sequential:
            run, wiring.turns = wiring.turns, wiring.turns + 1
        if runner.policy.retries:
            self._note_keepers(wiring)
        self.attempt = attempt = wiring.launch(run, self.number, details, payloads)
        return attempt

    def _details(self) -> Payload:
        scope = tuple(self.inherited) if self.inherited else (service.PROCESS, self.scope, b"")
        ledger = -self.number if self.covered and self.runner.policy.retries else 0
        around = self.observer and self.observer.around
        return self._encode((self.number, self.tries, scope, ledger, self.request, self.runner.trace, around))

    def _encode(self, with_request: object) -> Payload:
        try:
            return encode(with_request, True)
        except Exception as error:
            raise unsendable(f"One of the propagated variables {request_names(self.request)}", error) from error

    def _note_keepers(self, wiring: Wiring) -> None:
        live[-self.number] = False  # its ledger
        wiring.caller.retrying.add(self.number)
        self.keepers = {**self.keepers, **wiring.keepers} if self.keepers else wiring.keepers

    # After an attempt

    async def wait_for_stream(self, attempt: Attempt) -> None:
        if not attempt.waiter.done():
            await aside(attempt.waiter, "a stream to begin")

    def result(self, attempt: Attempt) -> Any:
        return read_result(attempt, self.runner.single)

    async def recover(self, attempt: Attempt) -> None:
        """Prepare the next attempt, or raise what ended this one."""
        problem = attempt.problem
        assert problem is not None
        verdict = Verdict.GIVE_UP
        if self.runner.policy.retries:
            setback = Setback(problem.error(), self.tries, problem.is_fault, self.inherited is None, self.delivered)
            verdict = self.runner.policy.decide(setback)
        if verdict is Verdict.GIVE_UP:
            raise problem.error()
        self.tries += 1
        self.detailed = True
        if verdict is Verdict.RECOMPUTE:
            scopes.close(self.scope)
            self.scope = new_number()
            live[self.scope] = False
        if problem.is_fault and self.chosen and not attempt.drained and not attempt.wiring.is_faulty:
            # A replica is stopping. The one that takes over cannot see when the old attempt's calls have ended.
            drained = attempt.wiring.loop.create_future()
            attempt.on_drained = lambda: None if drained.get_loop().is_closed() else service.wake(drained)
            await drained

    def fail(self, error: BaseException) -> None:
        attempt = self.attempt
        if self.observer is not None:
            self.observer.end(error)
            self.observer = None
        if self.inherited is not None and self.covered:
            scopes.break_barriers(self.inherited.number)
        if attempt is not None and not attempt.wiring.loop.is_closed():
            if attempt.inbox is not None:
                attempt.inbox.left = True
                attempt.inbox.items.clear()
            attempt.wiring.abandon(attempt)

    def end(self) -> None:
        attempt = self.attempt
        if self.detailed:
            if self.observer is not None:
                self.observer.end(None)
            if attempt is not None and attempt.wiring.plan.sequential and not attempt.drained:
                self.attempt = self.observer = None
                attempt.on_drained = self.end  # its other nodes run on, and need its scope
                return
        scopes.close(self.scope)
        if self.admitted:
            self.runner.gate.release()
        if self.chosen:
            self._release_replicas()
        if self.keepers is not None and attempt is not None:
            self._forget(attempt.wiring)

    def _forget(self, wiring: Wiring) -> None:
        hub = wiring.hub
        scopes.close(-self.number)
        wiring.caller.retrying.discard(self.number)
        if hub.closed or hub.loop.is_closed():
            return
        for key in self.keepers or ():
            link: SocketLink | None = hub.dialled.get(key) if key else None
            if link is not None:
                link.post((FORGET, HOST_PORT, self.number))
            elif key is None:
                hub.itself.post((FORGET, CALLER_HOST_PORT, self.number))
        hub.stir()
