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

from ..._errors import GraphClosedError
from ..._interfaces import Gone
from ..._observe import probes, reports, timelines
from ..._observe.probes import Probe
from ..._observe.reports import Pending, PendingExecution, PendingNode, Statistics
from ..._protocol.messages import CALLER_HOST_PORT
from ..._transport import service
from ..._transport.hubs import all_hubs
from ..deployments import problems
from ..deployments.endpoints import Endpoint
from ..executions.executions import Targets
from ..executions.executors import Runner
from ..executions.scopes import new_number

T = TypeVar("T")

_ANSWER_SECONDS = 5.0
_COLLECT_SECONDS = 60.0
"""A trace may be large."""


class _Survey(Generic[T]):
    """What one probe found in each actor of a graph. The backend asks, so their loops may be blocked."""

    def __init__(self, runner: Runner, targets: Targets, probe: Probe[T], seconds: float = _ANSWER_SECONDS) -> None:
        _check_open(runner)
        self._runner = runner
        self._probe = probe
        self._seconds = seconds
        self._actors: dict[str, tuple[str, Endpoint]] = {}
        for site in runner.plan.sites:
            if site.target is not None:
                target = targets[site.target]
                for index, replica in enumerate(target.replicas):
                    name = f"{site.actor}[{index}]" if target.pooled else site.actor
                    self._actors.setdefault(replica.ref.id, (name, replica))
        self.found: dict[str, list[T]] = {name: [] for name, _ in self._actors.values()}
        self.unanswered: tuple[str, ...] = ()

    async def take(self) -> list[T]:
        await service.wait(service.spawn(self._ask_all()))
        _check_open(self._runner)
        return [item for items in self.found.values() for item in items]

    async def _ask_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for name, endpoint in self._actors.values():
                tasks.start_soon(self._ask, name, endpoint)
        for site in self._runner.plan.sites:
            if site.target is None:
                hosts = [host for hub in all_hubs() if (host := hub.ports.get(CALLER_HOST_PORT))]
                self.found[site.actor] = [item for host in hosts for item in self._probe(host, self._runner.id)]  # type: ignore[arg-type]

    async def _ask(self, name: str, endpoint: Endpoint) -> None:
        try:
            if endpoint.death is not None:
                raise Gone
            with anyio.fail_after(self._seconds):
                self.found[name] = await endpoint.ref.ask(probes.probe_actor, self._probe, self._runner.id)
        except Gone:
            self.unanswered += (f"{name} is left out: it has died.",)
        except TimeoutError:
            self.unanswered += (f"{name} is left out: it did not answer in {self._seconds:g} s.",)


def _check_open(runner: Runner) -> None:
    if runner.closed:
        raise problems.closed(runner.plan.name).error()


async def statistics(runner: Runner, targets: Targets) -> Statistics:
    survey = _Survey(runner, targets, probes.read_tallies)
    return reports.sum_tallies(runner.plan, await survey.take(), survey.unanswered)


async def pending(runner: Runner, targets: Targets) -> Pending:
    survey = _Survey(runner, targets, probes.sight_calls)
    nodes: dict[tuple[int, int], list[PendingNode]] = defaultdict(list)
    for sighting in sorted(await survey.take(), key=lambda sighting: sighting.step):
        nodes[sighting.wiring, sighting.run].append(reports.pending_node(runner.plan, sighting))
    states: dict[int, tuple[str, list[PendingNode]]] = {}
    for wiring in list(runner.all_wirings):
        for run, attempt in wiring.attempts.copy().items():
            seen = nodes[wiring._base, run]
            if not attempt.concluded:
                states[attempt.execution] = "in flight" if seen else "waiting for a loop to read its messages", seen
            elif seen:
                states.setdefault(attempt.execution, ("over, but these nodes have not ended", seen))
    states.update({number: (f"waiting for {reason}", []) for number, reason in runner.waiting.copy().items()})
    executions = [
        PendingExecution(f"{service.PROCESS}-{number}", state, tuple(seen))
        for number, (state, seen) in sorted(states.items())
    ]
    return Pending(tuple(executions), survey.unanswered)


@contextlib.asynccontextmanager
async def trace(runner: Runner, targets: Targets, path: str | os.PathLike[str]) -> AsyncIterator[None]:
    if runner.trace:
        raise RuntimeError(f"{runner.plan.name} is being traced already. Leave that block first.")
    number = new_number()
    survey = _Survey(runner, targets, functools.partial(probes.take_spans, number), _COLLECT_SECONDS)
    with open(path, "w", encoding="utf-8") as file:  # now, so that a bad path fails before the work

        async def finish() -> None:
            runner.trace = 0
            with anyio.CancelScope(shield=True):
                try:
                    await survey.take()
                finally:
                    found, notes = survey.found, survey.unanswered
                    await asyncio.to_thread(timelines.write, file, runner.plan, service.PROCESS, found, notes)

        runner.trace = number
        try:
            yield
        except GeneratorExit:
            runner.trace = 0
            raise
        except BaseException:
            with contextlib.suppress(GraphClosedError):  # the block's own exception says more
                await finish()
            raise
        await finish()
