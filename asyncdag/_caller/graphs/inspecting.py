"""Asking a graph's actors what its nodes have done and are doing."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import anyio

from ..._actor.loops import ActorLoop
from ..._errors import GraphClosedError
from ..._interfaces import Gone
from ..._observe import probes, reports, timelines
from ..._observe.probes import Probe
from ..._observe.reports import Pending, PendingExecution, PendingNode, Statistics
from ..._parts import parts
from ..._protocol.addresses import CALLER_LOOP_PORT
from ..._transport import service
from ..._transport.hubs import Hubs
from ..deployments.endpoints import Endpoint, Targets
from ..executions.executors import Executor

T = TypeVar("T")

_ANSWER_SECONDS = 5.0
_COLLECT_SECONDS = 60.0
"""A trace may be large."""


class _Survey(Generic[T]):
    """What one probe found in each actor of a graph. The backend asks, so their loops may be blocked."""

    def __init__(self, executor: Executor, targets: Targets, probe: Probe[T], seconds: float = _ANSWER_SECONDS) -> None:
        executor.check_open()
        self._executor = executor
        self._probe = probe
        self._seconds = seconds
        self._actors: dict[str, tuple[str, Endpoint]] = {}
        for site in executor.plan.sites:
            if site.target is not None:
                target = targets[site.target]
                for index, replica in enumerate(target.replicas):
                    name = f"{site.actor}[{index}]" if target.pooled else site.actor
                    self._actors.setdefault(replica.ref.id, (name, replica))
        self.found: dict[str, list[T]] = {name: [] for name, _ in self._actors.values()}
        self.unanswered: tuple[str, ...] = ()

    async def take(self) -> list[T]:
        await service.wait(service.spawn(self._ask_all()))
        self._executor.check_open()
        return [item for items in self.found.values() for item in items]

    async def _ask_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for name, endpoint in self._actors.values():
                tasks.start_soon(self._ask, name, endpoint)
        for site in self._executor.plan.sites:
            if site.target is None:
                ports = [hub.ports.get(CALLER_LOOP_PORT) for hub in parts[Hubs].all()]
                loops = [loop for loop in ports if isinstance(loop, ActorLoop)]
                self.found[site.actor] = [
                    item for loop in loops for item in self._probe(loop, self._executor.program.id)
                ]

    async def _ask(self, name: str, endpoint: Endpoint) -> None:
        try:
            if endpoint.death is not None:
                raise Gone
            with anyio.fail_after(self._seconds):
                self.found[name] = await endpoint.ref.ask(probes.probe_actor, self._probe, self._executor.program.id)
        except Gone:
            self.unanswered += (f"{name} is left out: it has died.",)
        except TimeoutError:
            self.unanswered += (f"{name} is left out: it did not answer in {self._seconds:g} s.",)


async def statistics(executor: Executor, targets: Targets) -> Statistics:
    survey = _Survey(executor, targets, probes.read_tallies)
    return reports.sum_tallies(executor.plan, await survey.take(), survey.unanswered)


async def pending(executor: Executor, targets: Targets) -> Pending:
    survey = _Survey(executor, targets, probes.sight_calls)
    nodes: dict[tuple[int, int], list[PendingNode]] = defaultdict(list)
    for sighting in sorted(await survey.take(), key=lambda sighting: sighting.node):
        nodes[sighting.deployment, sighting.attempt_id].append(reports.pending_node(executor.plan, sighting))
    states: dict[int, tuple[str, list[PendingNode]]] = {}
    for deployment in executor.deployments():
        for attempt_id, attempt in deployment.attempts.by_id.copy().items():
            seen = nodes[deployment.port, attempt_id]
            if not attempt.concluded:
                states[attempt.execution] = "in flight" if seen else "waiting for a loop to read its messages", seen
            elif seen:
                states.setdefault(attempt.execution, ("over, but these nodes have not ended", seen))
        for attempt in deployment.caller.queue.attempts():
            if attempt.execution and deployment.owns(attempt.route):
                states[attempt.execution] = "waiting for its actors to start, or to take earlier inputs", []
    states.update({number: (f"waiting for {reason}", []) for number, reason in executor.unadmitted.copy().items()})
    executions = [
        PendingExecution(f"{service.PROCESS}-{number}", state, tuple(seen))
        for number, (state, seen) in sorted(states.items())
    ]
    return Pending(tuple(executions), survey.unanswered)


@contextlib.asynccontextmanager
async def trace(executor: Executor, targets: Targets, path: str | os.PathLike[str]) -> AsyncIterator[None]:
    if executor.trace:
        raise RuntimeError(f"{executor.plan.name} is being traced already. Leave that block first.")
    number = executor.scopes.new_number()
    survey = _Survey(executor, targets, functools.partial(probes.take_spans, number), _COLLECT_SECONDS)
    with open(path, "w", encoding="utf-8") as file:  # now, so that a bad path fails before the work

        async def finish() -> None:
            executor.trace = 0
            with anyio.CancelScope(shield=True):
                try:
                    await survey.take()
                finally:
                    found, notes = survey.found, survey.unanswered
                    await asyncio.to_thread(timelines.write, file, executor.plan, service.PROCESS, found, notes)

        executor.trace, executor.detailed = number, True
        try:
            yield
        except GeneratorExit:
            executor.trace = 0
            raise
        except BaseException:
            with contextlib.suppress(GraphClosedError):  # the block's own exception says more
                await finish()
            raise
        await finish()
