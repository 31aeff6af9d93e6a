"""The work behind `Graph.statistics`, `Graph.pending` and `Graph.trace`: querying a graph's actors about its nodes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import anyio

from ..._engine.deployments.endpoint import Endpoint, Targets
from ..._engine.executor import Executor
from ..._errors import GraphClosedError
from ..._interfaces import Gone
from ..._observe import probes, reports, timelines
from ..._observe.probes import CallSnapshot, Probe
from ..._observe.reports import Pending, PendingExecution, Statistics
from ..._parts import parts
from ..._plan.plan import Plan
from ..._plan.ranks import rank_name
from ..._snapshot.chains import Chains
from ..._transport import service
from ..._transport.hub import Hubs
from ..._wire.addresses import CALLER_LOOP_PORT
from ..._worker.actor_loop import ActorLoop

T = TypeVar("T")

_ANSWER_SECONDS = 5.0
"""How long an actor has to answer before it is left out."""
_COLLECT_SECONDS = 60.0
"""The same limit for collecting a trace, which may be large."""


class _Survey(Generic[T]):
    """Runs one probe on every loop of a graph's actors, and gathers what it finds.

    The probe travels by a control call, so an actor answers even while its loops are blocked.
    """

    def __init__(self, executor: Executor, targets: Targets, probe: Probe[T], seconds: float = _ANSWER_SECONDS) -> None:
        executor.check_open()
        self._executor = executor
        self._probe = probe
        self._seconds = seconds
        self._targets = targets
        self._actors: dict[str, tuple[str, Endpoint]] = {}
        """Each actor's display name and endpoint, by actor id."""
        self.found: dict[str, list[T]] = {}
        """The probe's findings, by the actor's display name."""
        self.ranks: dict[str, list[list[T]]] = {}
        """For each mesh, the findings in each rank."""
        self.unplaced: list[str] = []
        """A message for each mesh that the cluster has not been able to place."""
        self.unanswered: tuple[str, ...] = ()
        """A message for each actor that is left out, saying why."""

    def by_actor_and_rank(self) -> dict[str, list[T]]:
        """Return the findings by name, with each rank of a mesh listed as an actor of its own."""
        ranks = {rank_name(mesh, n): some for mesh, each in self.ranks.items() for n, some in enumerate(each)}
        return self.found | ranks

    def actors_with_findings(self) -> list[str]:
        """Return the ids of the actors in which the probe has found anything."""
        return [id for id, (name, _) in self._actors.items() if self.found[name] or any(self.ranks.get(name, ()))]

    async def run(self) -> list[T]:
        """Query all the actors, and return their findings as one list."""
        for label, target in self._executor.named(self._targets):
            for number, replica in target.numbered():
                self._actors.setdefault(replica.ref.id, (label if number is None else f"{label}[{number}]", replica))
        self.found = {name: [] for name, _ in self._actors.values()}
        await service.wait(service.spawn(self._ask_all()))
        self._executor.check_open()
        return [item for items in self.by_actor_and_rank().values() for item in items]

    async def _ask_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for name, endpoint in self._actors.values():
                tasks.start_soon(self._ask, name, endpoint)
        for partition in self._executor.outline().partitions:
            if partition.target is None:  # Nodes that are Ray tasks or plain Ray methods run on this process's loops.
                ports = [hub.ports.get(CALLER_LOOP_PORT) for hub in parts[Hubs].all()]
                loops = [loop for loop in ports if isinstance(loop, ActorLoop)]
                self.found[partition.actor] = [
                    item for loop in loops for item in self._probe(loop, self._executor.program.id)
                ]

    async def _ask(self, name: str, endpoint: Endpoint) -> None:
        try:
            if endpoint.death is not None:
                raise Gone
            ref, probe_args = endpoint.ref, (self._probe, self._executor.program.id)
            with anyio.fail_after(self._seconds):
                if endpoint.spec.ranks and endpoint.address is None and (need := await ref.why_unplaced()):
                    self.unplaced.append(f"{name} is waiting for room: {need}")
                    self.unanswered += (f"{self.unplaced[-1]}.",)
                    return
                self.found[name] += await ref.ask(probes.probe_actor, *probe_args)
                if endpoint.spec.ranks:
                    self.ranks[name] = await ref.ask(probes.probe_ranks, *probe_args, self._seconds / 2)
        except Gone:
            self.unanswered += (f"{name} is left out: it has died.",)
        except TimeoutError:
            self.unanswered += (f"{name} is left out: it did not answer in {self._seconds:g} s.",)


async def statistics(executor: Executor, targets: Targets) -> Statistics:
    survey = _Survey(executor, targets, probes.read_counters_by_node)
    await survey.run()
    pools = {name for name, target in executor.named(targets) if target.pooled}
    return reports.make_statistics(executor.outline(), survey.found, survey.ranks, pools, survey.unanswered)


async def pending(executor: Executor, targets: Targets) -> Pending:
    """Combine the actors' call snapshots with this process's own records, to give each execution one state."""
    survey = _Survey(executor, targets, probes.snapshot_calls)
    call_snapshots: dict[tuple[int, int], list[CallSnapshot]] = defaultdict(list)
    for call_snapshot in sorted(await survey.run(), key=lambda call_snapshot: call_snapshot.node):
        call_snapshots[call_snapshot.deployment, call_snapshot.attempt_id].append(call_snapshot)
    # These three go by execution number. An execution lingers if an attempt is over but some of its nodes still run.
    in_flight: dict[int, list[tuple[Plan, CallSnapshot]]] = defaultdict(list)
    lingering: dict[int, list[tuple[Plan, CallSnapshot]]] = defaultdict(list)
    queued: set[int] = set()
    for member in executor.members():
        for deployment in member.deployments():
            for attempt_id, attempt in deployment.attempts.by_id.copy().items():
                seen = [(member.plan, one) for one in call_snapshots[deployment.port, attempt_id]]
                if seen or not attempt.concluded:
                    (lingering if attempt.concluded else in_flight)[attempt.execution] += seen
            waiting = deployment.caller.queue.attempts()
            queued.update(attempt.execution for attempt in waiting if deployment.owns(attempt.route))
    # An execution may be in several of these groups, and each update overrides the earlier ones.
    states = {number: ("over, but these nodes have not ended", seen) for number, seen in lingering.items()}
    states.update({number: (state, lingering.get(number, [])) for number, state in executor.begun().items()})
    states.update({number: ("waiting for a loop to read its messages", []) for number in in_flight})
    unsent = "; ".join(["waiting for its actors to start, or to take earlier inputs", *survey.unplaced])
    states.update({number: (unsent, []) for number in queued - {0}})
    states.update({number: ("in flight", seen) for number, seen in in_flight.items() if seen})
    stalled = [attempt.execution for member in executor.members() for attempt in member.stalls.attempts()]
    states.update({number: ("waiting for a pool to have a replica", []) for number in stalled if number})
    reasons = executor.admission.reasons.copy().items()
    states.update({number: (f"waiting for {why}", []) for number, why in reasons if not in_flight.get(number)})
    chains = await Chains.beneath(
        [one for _, seen in states.values() for _, one in seen], survey.actors_with_findings()
    )
    executions = [
        PendingExecution(f"{service.PROCESS}-{number}", state, tuple([chains.pending_node(*one) for one in seen]))
        for number, (state, seen) in sorted(states.items())
    ]
    return Pending(tuple(executions), survey.unanswered)


@contextlib.asynccontextmanager
async def trace(executor: Executor, targets: Targets, path: str | os.PathLike[str]) -> AsyncIterator[None]:
    if executor.trace:
        raise RuntimeError(f"{executor.plan.name} is being traced already. Leave that block first.")
    number = executor.scopes.new_number()
    survey = _Survey(executor, targets, functools.partial(probes.take_spans, number), _COLLECT_SECONDS)
    with open(path, "w", encoding="utf-8") as file:  # Opened first, so that a bad path fails before the work.

        async def finish() -> None:
            executor.trace, subgraphs = 0, executor.take_subgraphs()
            with anyio.CancelScope(shield=True):
                try:
                    await survey.run()
                finally:
                    spans = service.PROCESS, survey.by_actor_and_rank(), survey.unanswered
                    await asyncio.to_thread(timelines.write, file, executor.plan.name, subgraphs, *spans)

        executor.trace = number
        try:
            yield
        except GeneratorExit:
            executor.trace = 0
            raise
        except BaseException:
            with contextlib.suppress(GraphClosedError):  # The block's own exception is more useful to the caller.
                await finish()
            raise
        await finish()
