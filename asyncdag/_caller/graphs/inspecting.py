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
from ..._graph.ranks import rank_name
from ..._interfaces import Gone
from ..._observe import probes, reports, timelines
from ..._observe.probes import Probe, Sighting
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
        self._targets = targets
        self._actors: dict[str, tuple[str, Endpoint]] = {}
        self.found: dict[str, list[T]] = {}
        self.ranks: dict[str, list[list[T]]] = {}
        """For each mesh, what was found in each rank."""
        self.unplaced: list[str] = []
        self.unanswered: tuple[str, ...] = ()

    def everywhere(self) -> dict[str, list[T]]:
        """Return what was found, with each rank as an actor of its own."""
        ranks = {rank_name(mesh, n): some for mesh, each in self.ranks.items() for n, some in enumerate(each)}
        return self.found | ranks

    async def take(self) -> list[T]:
        for label, target in self._executor.named(self._targets):
            for number, replica in target.numbered():
                self._actors.setdefault(replica.ref.id, (label if number is None else f"{label}[{number}]", replica))
        self.found = {name: [] for name, _ in self._actors.values()}
        await service.wait(service.spawn(self._ask_all()))
        self._executor.check_open()
        return [item for items in self.everywhere().values() for item in items]

    async def _ask_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for name, endpoint in self._actors.values():
                tasks.start_soon(self._ask, name, endpoint)
        for site in self._executor.outline().sites:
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
            ref, question = endpoint.ref, (self._probe, self._executor.program.id)
            with anyio.fail_after(self._seconds):
                if endpoint.spec.ranks and endpoint.address is None and (need := await ref.why_unplaced()):
                    self.unplaced.append(f"{name} is waiting for room: {need}")
                    self.unanswered += (f"{self.unplaced[-1]}.",)
                    return
                self.found[name] += await ref.ask(probes.probe_actor, *question)
                if endpoint.spec.ranks:
                    self.ranks[name] = await ref.ask(probes.probe_ranks, *question, self._seconds / 2)
        except Gone:
            self.unanswered += (f"{name} is left out: it has died.",)
        except TimeoutError:
            self.unanswered += (f"{name} is left out: it did not answer in {self._seconds:g} s.",)


async def statistics(executor: Executor, targets: Targets) -> Statistics:
    survey = _Survey(executor, targets, probes.read_tallies)
    await survey.take()
    pools = {name for name, target in executor.named(targets) if target.pooled}
    return reports.sum_tallies(executor.outline(), survey.found, survey.ranks, pools, survey.unanswered)


async def pending(executor: Executor, targets: Targets) -> Pending:
    survey = _Survey(executor, targets, probes.sight_calls)
    sightings: dict[tuple[int, int], list[Sighting]] = defaultdict(list)
    for sighting in sorted(await survey.take(), key=lambda sighting: sighting.node):
        sightings[sighting.deployment, sighting.attempt_id].append(sighting)
    flying: dict[int, list[PendingNode]] = defaultdict(list)
    lingering: dict[int, list[PendingNode]] = defaultdict(list)
    queued: set[int] = set()
    for member in executor.members():
        for deployment in member.deployments():
            for attempt_id, attempt in deployment.attempts.by_id.copy().items():
                seen = [reports.pending_node(member.plan, one) for one in sightings[deployment.port, attempt_id]]
                if seen or not attempt.concluded:
                    (lingering if attempt.concluded else flying)[attempt.execution] += seen
            waiting = deployment.caller.queue.attempts()
            queued.update(attempt.execution for attempt in waiting if deployment.owns(attempt.route))
    states = {number: ("over, but these nodes have not ended", seen) for number, seen in lingering.items()}
    states.update({number: (state, lingering.get(number, [])) for number, state in executor.begun().items()})
    states.update({number: ("waiting for a loop to read its messages", []) for number in flying})
    unsent = "; ".join(["waiting for its actors to start, or to take earlier inputs", *survey.unplaced])
    states.update({number: (unsent, []) for number in queued - {0}})
    states.update({number: ("in flight", seen) for number, seen in flying.items() if seen})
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
            executor.trace, pieces = 0, executor.take_pieces()
            with anyio.CancelScope(shield=True):
                try:
                    await survey.take()
                finally:
                    spans = service.PROCESS, survey.everywhere(), survey.unanswered
                    await asyncio.to_thread(timelines.write, file, executor.plan.name, pieces, *spans)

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
