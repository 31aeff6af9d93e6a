"""`RetryHandler`, which recovers from a subgraph's failed attempt, or from the loss of its held value.

The execution's `RetryBudget` decides whether the subgraph may run again, as it does for a fixed graph. This module
works out what else has to run again, so that the execution never mixes two results of one node:

- A lost value of which the caller has a backup is not made again. The caller holds it in place of its producer.
- Any other value is made again, and its digest is compared with the first result's before any reader gets it.
- If the results differ or cannot be compared, everything that was made from the first result is made again too.
- If any of that is *exposed*, and so cannot be taken back, the subgraph fails with `RecoveryFailed`.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from typing import cast

from ..._plan.plan import Carries
from ..._transport import service
from ..._wire.failures import SHUT_DOWN, Failure
from ..._wire.payloads import NO_COPY, digest_of, size_in, size_of
from ..deployments.attempt import Attempt
from ..execution import Execution
from ..recovery import FailureReport, RetryVerdict
from ..runner import Runner, describe_crash
from .failures import used_too_late, would_mix
from .give_up import give_up
from .held_value import HeldValue, Holder
from .sender import InputLost, SubgraphSpec
from .states import DONE, FAILED, RUNNING, WAITING
from .subgraph import Subgraph

_MAX_LINEAGE_BYTES = 32 * 1024**2
"""How much input is kept in order to remake a chain of values that can have no backups."""


class _Reruns:
    """The set of subgraphs that have to start again together. Nothing is changed until `start` is called.

    The set grows in both directions: to the readers that are waiting for a member or have read an outdated result, and
    to the sources whose values a member has used up.
    """

    def __init__(self, first: Subgraph, *others: Subgraph, has_changed: bool = False) -> None:
        """With `has_changed`, `first` has just run again and given another result, so it need not run once more."""
        self.subgraphs: dict[Subgraph, None] = {}
        """The members, as an ordered set that begins with `first`."""
        self.changed: set[Subgraph] = set()
        """The members whose new results count as different from their earlier ones."""
        self.stale: set[Subgraph] = set()
        """The readers whose inputs will differ, so that their loops must not reuse their cached outputs."""
        self.failed_readers: list[Subgraph] = []
        """Failed readers whose other nodes may still be running, and would wait for ever for a cancelled source."""
        self._first = first
        self._to_visit: list[Subgraph] = []
        self._add(first, has_changed or not _has_digest(first))
        for other in others:
            self._add(other, not _has_digest(other))
        while self._to_visit:
            subgraph = self._to_visit.pop()
            if subgraph.held is not None:
                self._add_readers(subgraph, subgraph.held)
            if _was_taken(subgraph) and not (has_changed and subgraph is first):
                for source, recall in subgraph.sources.items():
                    if recall.consumes and source.state not in (WAITING, FAILED):
                        self._add(source, not _has_digest(source))

    def _add(self, subgraph: Subgraph, changed: bool) -> None:
        if subgraph not in self.subgraphs or (changed and subgraph not in self.changed):
            self.subgraphs[subgraph] = None
            self._to_visit.append(subgraph)
            if changed:
                self.changed.add(subgraph)

    def _add_readers(self, subgraph: Subgraph, held: HeldValue[Subgraph]) -> None:
        """Add the readers that are affected when `subgraph` runs again."""
        changed = subgraph in self.changed
        for reader, recall in (held.readers | held.dependants if changed else held.readers).items():
            is_stale = recall.brings_data and (changed or recall.writes)
            if is_stale:
                self.stale.add(reader)
            if reader.state is FAILED:
                self.failed_readers += [reader] if subgraph.state is not DONE or held.use.streams else []
            elif reader.state is WAITING or reader is self._first:
                continue
            elif is_stale or (reader.state is not DONE and (subgraph.state is not DONE or held.use.streams)):
                self._add(reader, is_stale or not _has_digest(reader))

    def is_impossible(self) -> bool:
        """Return whether a member has given the function a stream item, or can no longer be sent again."""
        return any(_has_given_items(subgraph) for subgraph in self.subgraphs) or any(
            subgraph.sender.spec is None and not _is_exposed(subgraph) for subgraph in self.subgraphs
        )

    def first_conflict(self) -> Subgraph | None:
        """Return a member that would give a different result although its first result is exposed, if there is one."""
        return next(
            (subgraph for subgraph in self.subgraphs if subgraph in self.changed and _is_exposed(subgraph)), None
        )

    def start(self, but: Subgraph | None = None) -> None:
        """Reset every member except `but`, so that each is sent again."""
        for subgraph in self.failed_readers:
            subgraph.cancel_attempt()
        for subgraph in self.stale:
            if (runner := subgraph.sender.runner) is not None and runner.history is not None:
                runner.history.generation += 1
        for subgraph in reversed(self.subgraphs):
            if subgraph is not but:
                self._reset(subgraph)

    def _reset(self, subgraph: Subgraph) -> None:
        """Reset one member. Its old result is discarded if it counts as changed, and is otherwise to be verified."""
        changed, delivery = subgraph in self.changed, subgraph.delivery
        if subgraph.held is not None:
            retry_info = subgraph.held.retry_info
            retry_info.verifying, retry_info.mutated = not changed, False
            if changed:
                retry_info.digest = retry_info.backup = None
            if retry_info.verifying and delivery is None:
                subgraph.sender.for_later = Carries.HOLD, Carries.DIGEST
        if changed and delivery is not None and delivery.fetched is not None:
            delivery.fetched = None
            for watcher in subgraph.watchers:
                watcher.withdraw(subgraph)
        subgraph.reset()
        if (runner := subgraph.sender.runner) is not None and runner.choice is not None:
            runner.remove_from_load()


def _has_digest(subgraph: Subgraph) -> bool:
    return subgraph.held is not None and subgraph.held.retry_info.digest is not None


def _was_taken(subgraph: Subgraph) -> bool:
    """Return whether any part of the subgraph's latest attempt may have run."""
    return subgraph.attempt is not None and subgraph.attempt.may_have_run


def _is_exposed(subgraph: Subgraph) -> bool:
    return bool(
        (subgraph.held and subgraph.held.retry_info.exposed) or (subgraph.delivery and subgraph.delivery.exposed)
    )


def _has_unread_items(subgraph: Subgraph) -> bool:
    return bool(subgraph.attempt and subgraph.attempt.inbox and subgraph.attempt.inbox.items)


def _has_given_items(subgraph: Subgraph) -> bool:
    """Return whether the function has had, or is sure to get, an item of the subgraph's stream."""
    if subgraph.attempt is None or subgraph.attempt.inbox is None or subgraph.held is not None:
        return False
    return _has_unread_items(subgraph) or _is_exposed(subgraph)


def _may_have_begun(subgraph: Subgraph) -> bool:
    """Return whether a reader may have run one of its nodes, although one of the values that it reads has not come."""
    if not _was_taken(subgraph):
        return False
    plan = cast(Runner, subgraph.sender.runner).plan
    calls = [node for node in plan.nodes if not node.is_internal]
    takes_all = len(calls) == 1 and all(edge.source == calls[0].id for edge in plan.outputs)
    reads_stream = any(recall.held.use.streams for recall in subgraph.sources.values())
    return subgraph.state is DONE or reads_stream or (bool(calls) and not takes_all)


class RetryHandler:
    """Decides what follows when something goes wrong in a subgraph. It has no state, so all subgraphs share one."""

    def recover(self, subgraph: Subgraph) -> None:
        """Take a subgraph out of `RECOVERING`: send it again, fail it, or end the execution with its `Return`."""
        sender, attempt = subgraph.sender, subgraph.attempt
        raised, sender.raised = sender.raised, None
        if type(raised) is InputLost:
            subgraph.reset()
        elif raised is not None:
            failure = Failure.raised(raised, "asyncdag, while it sent a node")
            give_up(subgraph, failure, failure.error)
        elif attempt is None or attempt.failure is None:
            self._handle_return(subgraph)
        elif subgraph.held is not None and subgraph.held.retry_info.backup is not None:
            # The caller has the value already, so only the news that the attempt succeeded was lost.
            subgraph.force_done()
        else:
            failure_report = cast(Runner, sender.runner).failure_report(attempt)
            if not subgraph.has_calls and all(recall.held.retry_info.backup for recall in subgraph.sources.values()):
                # The subgraph only selects from values that the caller has backups of, so resending costs no retry.
                failure_report = failure_report._replace(needs_retry=False)
            self._retry(subgraph, failure_report, attempt)

    def _handle_return(self, subgraph: Subgraph) -> None:
        """End the execution with a node's `Return`, once the function has taken any earlier stream items."""
        if subgraph.delivery is not None and subgraph.watchers and _has_unread_items(subgraph):
            subgraph.delivery.returns = True
        else:
            subgraph.end_with_return()
        subgraph.abort()

    def replace(self, source: Subgraph, reader: Subgraph) -> bool:
        """Restore the value of a settled `source`, which `reader` needs but no loop holds.

        Return `True` if the value is held again at once. Otherwise the reader has failed, or will be enqueued later.
        """
        scheduler, held = source.scheduler, cast(HeldValue[Subgraph], source.held)
        if source.delivery is not None:
            source.delivery.back_up_unexposed()
        if held.retry_info.backup is not None:
            held.move_to_caller(scheduler)
            return True
        if (holder := held.holder) is None:
            if held.retry_info.mutated and source.sender.spec is not None:
                # The mutated object was released on purpose, since a reader that runs again needs a new one.
                self._run_again(source, _Reruns(source), Failure.link_lost(held.use.name))
            else:
                error = functools.partial(used_too_late, held.use.name)
                give_up(reader, Failure.raised(error(), "asyncdag"), error)
        elif (failure := _why_lost(holder, reader)) is not None:
            held.forget_holder()
            self._retry(source, _report_loss(source, holder, failure), None)
        return False

    def _retry(self, subgraph: Subgraph, failure_report: FailureReport, attempt: Attempt | None) -> None:
        """Ask the execution's budget what follows a failure, and act on its verdict.

        If `attempt` is `None`, the subgraph had succeeded, and its held value has been lost since.
        """
        scheduler = subgraph.scheduler
        reruns = _Reruns(subgraph, *_retried_with(subgraph, failure_report))
        is_fixed_graph, others = scheduler.executor.is_fixed_graph, list(reruns.subgraphs)[1:]
        if subgraph.sender.spec is None or reruns.is_impossible() or (is_fixed_graph and scheduler.run.has_yielded):
            # Running again is impossible. `delivered` makes the budget give up, unless nothing has run.
            failure_report = failure_report._replace(delivered=failure_report.needs_retry or failure_report.delivered)
        if not scheduler.executor.caches_outputs and any(map(_may_have_begun, others)):
            failure_report = failure_report._replace(needs_retry=True)
        verdict = scheduler.execution.judge_failure(failure_report, can_start_over=is_fixed_graph)
        if verdict is RetryVerdict.GIVE_UP:
            give_up(subgraph, failure_report.failure)
        elif verdict is RetryVerdict.RECOMPUTE:
            scheduler.run.start_over()
        elif self._run_again(subgraph, reruns, failure_report.failure):
            retrying = verdict is RetryVerdict.REPLAY
            for other in reruns.subgraphs:
                last = other.attempt
                if last is not None and (last is attempt or (last.failure is None and last.blamed is not None)):
                    cast(Runner, other.sender.runner).reconsider_replicas(last, retrying=retrying)
                if is_fixed_graph and other is not subgraph:
                    _pause(other, None, retrying)
            _pause(subgraph, attempt, retrying)

    def _run_again(self, subgraph: Subgraph, reruns: _Reruns, cause: Failure | None) -> bool:
        """Start the reruns unless they would mix two results, and return whether they have started.

        If they would, the execution starts over where it can, and otherwise `subgraph` fails with `RecoveryFailed`. If
        `cause` is `None`, the reruns are needed because `subgraph` has just run again and given another result.
        """
        scheduler, conflict = subgraph.scheduler, reruns.first_conflict()
        if conflict is None and not (cause is None and reruns.is_impossible()):
            reruns.start(but=subgraph if cause is None else None)
            return True
        if scheduler.executor.is_fixed_graph and not scheduler.run.has_yielded:
            scheduler.run.start_over()
        else:
            uses = [one.held.use for one in reruns.subgraphs if one in reruns.changed and one.held is not None]
            incomparable = [use for use in uses if cause and (use.streams or not use.copy)]
            error = functools.partial(would_mix, (incomparable or uses)[0].name, cause)
            give_up(subgraph, Failure.raised(error(), "asyncdag"), error)
        return False

    def accept(self, subgraph: Subgraph) -> bool:
        """Record the backup or digest that a successful attempt has brought. Return whether the subgraph may settle.

        If the attempt was a rerun and its result differs from the first, whatever was made from the first runs again.
        """
        held, attempt = cast(HeldValue[Subgraph], subgraph.held), cast(Attempt, subgraph.attempt)
        retry_info, kind = held.retry_info, subgraph.sender.for_later[-1]
        if held.use.streams or not held.use.copy:
            _limit_lineage_size(subgraph, held)
        if kind is Carries.BACKUP:
            copy = attempt.values[0]
            retry_info.lineage_cut = copy == NO_COPY
            if not retry_info.lineage_cut:
                held.expose(copy, retries=True)
            attempt.values = []
            return True
        if kind is Carries.DIGEST:
            digest = None if attempt.values[0] == NO_COPY else attempt.values[0]
            retry_info.size = size_in(digest) if isinstance(digest, bytes) and held.use.copy else retry_info.size
        else:
            digest = digest_of(attempt.values[0]) if retry_info.verifying else retry_info.digest
        differs = retry_info.verifying and digest != retry_info.digest
        if differs and not self._run_again(subgraph, _Reruns(subgraph, has_changed=True), None):
            return False
        retry_info.digest, retry_info.verifying = digest, False
        return True


def _retried_with(subgraph: Subgraph, failure_report: FailureReport) -> list[Subgraph]:
    """For a fixed graph, return the other subgraphs that a retry includes.

    A fixed graph's retry is a new attempt at the whole graph. So it also reruns the nodes that are still running, and
    the finished nodes whose actors have died.
    """
    scheduler, budget = subgraph.scheduler, subgraph.scheduler.execution.budget
    if not (scheduler.executor.keeps_all and failure_report.needs_retry and budget is not None):
        return []
    subgraphs = [one for one in scheduler.subgraphs if isinstance(one, Subgraph)]
    is_new = failure_report.round == budget.round
    return [one for one in subgraphs if (one.state is RUNNING and is_new) or (one.state is DONE and _has_died(one))]


def _has_died(subgraph: Subgraph) -> bool:
    """Return whether an actor has died since it ran one of the subgraph's nodes."""
    attempt, runner = subgraph.attempt, subgraph.sender.runner
    if attempt is None or runner is None or not attempt.may_have_run:
        return False
    return any(
        attempt.route.placements[node.partition].ended_incarnation for node in runner.plan.nodes if not node.is_internal
    )


def _pause(subgraph: Subgraph, attempt: Attempt | None, retrying: bool) -> None:
    """Delay a subgraph's next attempt, if its failed attempt has to drain, or there is a backoff or a quarantine."""
    scheduler, runner = subgraph.scheduler, cast(Runner, subgraph.sender.runner)
    execution = scheduler.execution if retrying and scheduler.execution.must_pause else None
    if execution is not None or (attempt is not None and runner.must_drain(attempt)):
        wait = _wait(runner, attempt, execution)
        subgraph.blocker = task = asyncio.Task(wait, loop=scheduler.loop, context=contextvars.Context())
        task.add_done_callback(lambda _: scheduler.enqueue_threadsafe(subgraph))


async def _wait(runner: Runner, attempt: Attempt | None, execution: Execution | None) -> None:
    if attempt is not None:
        await runner.drain(attempt)
    if execution is not None:
        await execution.pause()


def _limit_lineage_size(subgraph: Subgraph, held: HeldValue[Subgraph]) -> None:
    """For a value that can have no backup, cut its lineage once the inputs that it keeps take too much memory."""
    retry_info, spec = held.retry_info, cast(SubgraphSpec, subgraph.sender.spec)
    sources = [recall.held for recall in spec.recalls if not recall.held.usable]
    retry_info.size = sum(map(size_of, spec.constants)) + sum(source.retry_info.size for source in sources)
    if retry_info.size > _MAX_LINEAGE_BYTES and any(source.use.streams or not source.use.copy for source in sources):
        retry_info.lineage_cut, retry_info.size = True, 0


def _report_loss(subgraph: Subgraph, holder: Holder, failure: Failure) -> FailureReport:
    """Describe the loss of a held value as a failure report, for the execution's budget."""
    history, address, endpoint = cast(Runner, subgraph.sender.runner).history, holder.link.address, holder.endpoint
    failure_report = FailureReport(failure, round=history.round if history else 0)
    if address is None or endpoint is None or not endpoint.has_outlived(address):
        return failure_report
    crash = describe_crash(endpoint, address.incarnation, subgraph.scheduler.execution.number, history)
    return failure_report._replace(incarnations={address.incarnation}, crash=crash)


def _why_lost(holder: Holder, asker: Subgraph) -> Failure | None:
    """Return the failure that explains why a loop's held value is gone.

    If the lost link has yet to be diagnosed, return `None`, and enqueue `asker` when the diagnosis is ready.
    """
    scheduler, link, endpoint = asker.scheduler, holder.link, holder.endpoint
    if endpoint is None or link.address is None:
        return SHUT_DOWN
    name, diagnoses = endpoint.spec.name, scheduler.failure_state.diagnoses
    if endpoint.death is not None:
        return endpoint.death
    if link.open:
        return Failure.died(name) if endpoint.has_outlived(link.address) else Failure.link_lost(name)
    if link not in diagnoses:
        diagnoses[link] = service.start(endpoint.diagnose(link.address))
    diagnosis = diagnoses[link]
    if not diagnosis.done():
        diagnosis.add_done_callback(lambda _: scheduler.enqueue_threadsafe(asker))
        return None
    if diagnosis.cancelled():
        return SHUT_DOWN
    return Failure.link_lost(name) if diagnosis.exception() else diagnosis.result()
