"""A runner is a plan that this process can execute: a graph's, or a direct call's."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
from asyncio import get_running_loop
from collections.abc import AsyncGenerator, Hashable, Sequence
from typing import Any

from ..._actor.context import CURRENT, OPEN_SCOPE, propagated
from ..._actor.edges import full_outlet, pack
from ..._actor.limits import UNLIMITED, Limiter
from ..._codec.failures import unsendable
from ..._codec.payloads import Parcel
from ..._codec.values import encode
from ..._graph.plans import CALLER, Plan, Portion
from ..._graph.retries import Policy
from ..._graph.templates import Constant, Slot
from ..._protocol.messages import PUT
from ..._transport import service
from ..._transport.hubs import current_hub
from ..deployments import problems
from ..deployments.attempts import Attempt, read_result
from ..deployments.deployments import Wiring
from ..deployments.endpoints import Endpoint, Unavailable
from . import scopes
from .executions import Execution, Observers, Targets
from .scopes import live, new_number

_MAX_WIRINGS = 256
"""With pools there is one for each combination of replicas that has been used."""


class Runner:
    """It holds no actor, so that a direct call's runner can be kept. Each execution is given its targets."""

    def __init__(
        self, plan: Plan, *, direct: bool = False, pooled: bool, max_in_flight: int = UNLIMITED, policy: Policy
    ) -> None:
        self.id = secrets.randbits(62)
        self.plan = plan
        self.direct = direct
        self.pooled = pooled
        self.policy = policy
        self.max_in_flight = max_in_flight
        self.gate = Limiter(max_in_flight)
        self.door = Limiter(1)
        """Keeps a newcomer behind an execution that has been given its place, but has yet to wake."""
        self.turnstile = Limiter(1)
        """Keeps a sequential graph's executions in order while they wait for a wiring."""
        self.portions = [(encode(p, True), _peer_sites(p)) for p in plan.portions(keeps=policy.retries > 0)]
        self.wirings: dict[Hashable, Wiring] = {}
        """Those that take new attempts."""
        self.all_wirings: dict[Wiring, None] = {}
        self.waiting: dict[int, str] = {}
        """What each execution is waiting for, if it has no attempt in flight."""
        self.trace = 0
        self.closed = False
        self.single = isinstance(plan.result, Slot) and len(plan.outputs[0].parts) == 1
        self.inputs_name = f"An argument of {plan.name}"
        self._simple = not (pooled or policy.retries or plan.sequential)
        self._sole_input = plan.sole_input()

    async def execute(self, targets: Targets, args: tuple[Any, ...]) -> Any:
        """Run an execution. One that has nothing to wait for, inherit or retry needs no more than its one attempt."""
        wiring, gate = self.wirings.get(get_running_loop()), self.gate
        simple = (
            self._simple
            and wiring
            and wiring.ready
            and not (wiring.queued or self.trace or (wiring.heavy and full_outlet(wiring.feeds)))
        )
        if not simple or CURRENT.get() or OPEN_SCOPE.get() or propagated or Observers.start or gate.free <= 0:
            execution = Execution(self, targets, args)
            return await (self.run_in_order(execution) if self.plan.sequential else self.run(execution))
        gate.free -= 1
        assert wiring is not None
        run, attempt = new_number(), None
        live[run] = False
        try:
            attempt = self._launch(wiring, run, args)
            await attempt.waiter
            if attempt.problem is not None:
                raise attempt.problem.error()
            return read_result(attempt, self.single)
        except BaseException:
            if attempt is not None and not wiring.loop.is_closed():
                wiring.abandon(attempt)
            raise
        finally:
            scopes.close(run)
            gate.release()

    def _launch(self, wiring: Wiring, run: int, args: tuple[Any, ...]) -> Attempt:
        if self._sole_input is None:
            return wiring.launch(run, run, None, pack(wiring.plan.feeds, args, self.inputs_name))
        try:
            payload = encode(args[self._sole_input])
        except Exception as error:
            raise unsendable(self.inputs_name, error) from error
        if type(payload) is Parcel:
            return wiring.launch(run, run, None, [payload] * len(wiring.feeds))
        alone = not wiring.attempts
        for outlet in wiring.feeds:
            outlet.link.emit((PUT, outlet.port, run, outlet.id, None, payload), alone)
        attempt = wiring.attempts[run] = Attempt(wiring, run, run)
        return attempt

    async def run(self, execution: Execution) -> Any:
        try:
            while True:
                attempt = execution.start_at_once() or await execution.start()
                await attempt.waiter
                if attempt.problem is None:
                    return execution.result(attempt)
                await execution.recover(attempt)
        except BaseException as error:
            execution.fail(error)
            raise
        finally:
            execution.end()

    async def run_in_order(self, execution: Execution) -> Any:
        """Run on the service loop: one order for all of this process's loops, which outlasts each of them."""
        try:
            await self.door.acquire()
            try:
                await execution.admit()
                execution.capture()
                running = service.spawn(self.run(execution))
            finally:
                self.door.release()
        except BaseException as error:
            execution.fail(error)
            execution.end()
            raise
        return await service.wait(running)

    async def stream(self, targets: Targets, args: tuple[Any, ...], holder: object) -> AsyncGenerator[Any, None]:
        """Yield once when started, and then the items. `holder` is kept alive meanwhile."""
        execution = Execution(self, targets, args)
        try:
            attempt = await execution.start()
            yield None
            while True:
                await execution.wait_for_stream(attempt)
                inbox = attempt.inbox
                while inbox is not None and (inbox.items or not attempt.concluded) and not self.closed:
                    if inbox.items:
                        execution.delivered = True
                        yield inbox.take()
                    else:
                        await inbox.wait()
                if self.closed:
                    raise problems.closed(self.plan.name).error()
                if attempt.problem is None:
                    break
                await execution.recover(attempt)
                attempt = await execution.start()
            last = [execution.result(attempt)] if attempt.returned else []
        except BaseException as error:
            execution.fail(error)
            raise
        finally:
            execution.end()
        for value in last:
            yield value

    def wiring_for(self, endpoints: Sequence[Endpoint]) -> Wiring:
        """Give the running loop's wiring to these actors, which may not be ready yet."""
        self._check_open()
        for endpoint in endpoints:
            if endpoint.death is not None:
                raise Unavailable(endpoint.death)
        loop = get_running_loop()
        key = (loop, *[endpoint.key for endpoint in endpoints]) if self.pooled else loop
        wiring = self.wirings.get(key)
        if wiring is None:
            if len(self.wirings) >= _MAX_WIRINGS:
                next(iter(list(self.wirings.values()))).retire()
            wiring = self.wirings[key] = Wiring(self, key, current_hub(), endpoints)
            self.all_wirings[wiring] = None
            if self.closed:  # by another thread, which may have missed this one
                wiring.close(problems.closed(self.plan.name))
            else:
                wiring.connect()
        return wiring

    def _check_open(self) -> None:
        if self.closed:
            raise Unavailable(problems.closed(self.plan.name))

    def forget(self, key: Hashable, wiring: Wiring) -> None:
        self.all_wirings.pop(wiring, None)
        if self.wirings.get(key) is wiring:
            self.wirings.pop(key, None)

    def close(self, here: asyncio.AbstractEventLoop | None = None) -> None:
        """From any thread or finaliser. The wirings of the loop `here`, which must be running this, close at once."""
        self.closed = True
        problem = problems.closed(self.plan.name)
        for wiring in list(self.all_wirings):
            wiring.ready = False
            if wiring.loop is here:
                wiring.close(problem)
            else:
                service.post(wiring.loop, wiring.close, problem)
        # A paused stream keeps its place, so those that wait for one are let in, to find the graph closed.
        if self.gate.free <= 0:
            service.post(service.loop(), self.gate.open)
        # Let go of the constants, which may be large or hold references.
        steps = tuple(step._replace(method=step.name, args=(), kwargs={}) for step in self.plan.steps)
        self.plan = dataclasses.replace(self.plan, steps=steps, result=Constant(None))
        self.portions = []


def _peer_sites(portion: Portion) -> set[int]:
    return {edge.target_site for step in portion.steps for edge in step.outlets} - {CALLER, portion.site}
