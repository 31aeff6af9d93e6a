"""`assemble`, which joins the actors' reports into one `Snapshot`. This module does no I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._interfaces import ListedActor, ListedPool, ReferenceId
from .._observe.probes import HOLDING
from .deadlocks import deadlocked
from .receivers import CallKey
from .records import ActorRecord, CallRecord, LoopRecord
from .reports import WITH_RANKS, ActorReport, AwaitedAttempt, AwaitedNode, CallReport, Slots, Unanswered, call_id
from .snapshot import Snapshot

_NOT_IN_CALL = "not in this call, which it has left or has yet to begin"
_NOT_SERVING = "unplaced", "starting", "not answering"


def assemble(
    listed: Sequence[ListedActor], answers: Mapping[str, ActorReport | Unanswered], pools: Iterable[ListedPool] = ()
) -> Snapshot:
    """Join the actors' reports into a snapshot.

    `answers` has an entry for each actor that has an address, by the actor's id.
    """
    reports = {id: answer for id, answer in answers.items() if isinstance(answer, ActorReport)}
    pools_of = _pools_by_actor(pools, reports)
    actors = [_actor_record(actor, answers.get(actor.id), pools_of.get(actor.id, ())) for actor in listed]
    actors.sort(key=lambda actor: (actor.class_name, actor.pools, actor.name or "", actor.rank or 0, actor.pid or 0))
    return Snapshot(tuple(actors), tuple(_Calls({actor.id: actor for actor in actors}, reports).records()))


def _pools_by_actor(pools: Iterable[ListedPool], reports: Mapping[str, ActorReport]) -> dict[str, tuple[str, ...]]:
    """Return the ids of each actor's pools, according to the newest membership of each pool.

    A pool lists only rank 0 of a mesh, so the other ranks come from rank 0's report.
    """
    found: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for pool in {pool.id: pool for pool in sorted(pools)}.values():
        for replica in pool.replicas:
            for actor in (replica, *(reports[replica].followers if replica in reports else ())):
                found[actor] += (pool.id,)
    return found


def _actor_record(actor: ListedActor, answer: ActorReport | Unanswered | None, pools: tuple[str, ...]) -> ActorRecord:
    state, reason = ("unplaced", actor.lack) if actor.lack else ("starting", None)
    record = ActorRecord(
        actor.id,
        actor.class_name,
        actor.name,
        None,
        state,
        reason,
        actor.node,
        actor.host,
        actor.pid,
        actor.restarts,
        None,
        (),
        pools,
    )
    if answer is None:
        return record
    if isinstance(answer, Unanswered):
        return replace(record, state="not answering", reason=answer.reason)
    # Rank 0 also reports its own part of a mesh call, so the mesh call itself is not counted.
    counts = Counter(
        (call.group, call.state.startswith("waiting")) for call in answer.calls if call.state != WITH_RANKS
    )
    loops = [
        LoopRecord(group, limit, counts[group, False], counts[group, True]) for group, limit in answer.limits.items()
    ]
    return replace(
        record, rank=answer.rank, state=answer.state, memory=answer.memory, loops=tuple(loops), keys=answer.keys
    )


@dataclass(eq=False)
class _Call:
    """A reported call, with what the other reports add to it."""

    actor: str
    report: CallReport
    caller: str | None = None
    waits_for: list[_Call] = field(default_factory=list)
    needs: list[Hashable] = field(default_factory=list)
    """The calls, and the slots, without which this call cannot end."""

    def __post_init__(self) -> None:
        self.id = call_id(self.report.key, self.report.node, self.report.rank)


class _Calls:
    """The calls of a whole cluster, linked by their waits."""

    def __init__(self, actors: Mapping[str, ActorRecord], reports: Mapping[str, ActorReport]) -> None:
        self._actors = actors
        self._reports = reports
        self._names = {id: str(actor) for id, actor in actors.items()}
        self._calls = [_Call(actor, call) for actor, report in reports.items() for call in report.calls]
        self._calls.sort(key=lambda call: -(call.report.age or 0))
        self._by_id = {call.id: call for call in self._calls}
        self._by_key: dict[CallKey, list[_Call]] = defaultdict(list)
        self._holders: dict[tuple[str, Slots], list[_Call]] = defaultdict(list)
        """By an actor's id and some of its slots: the calls that hold those, oldest first."""
        self._blockers: dict[tuple[str, str | None], _Call] = {}
        """By an actor's id and a group: the call that is blocking that loop."""
        hubs = {hub: self._names[actor] for actor, report in reports.items() for hub in report.hubs}
        for call in self._calls:
            call.caller = hubs.get(call.report.peer) or call.report.peer.rpartition("/")[2] or None
            if call.report.rank is None:  # A rank's call belongs beneath the mesh call.
                self._by_key[call.report.key].append(call)
            if call.report.holds is not None:
                self._holders[call.actor, call.report.holds].append(call)
            if call.report.state == HOLDING and call.report.group in reports[call.actor].blocked:
                self._blockers[call.actor, call.report.group] = call
        for call in list(self._calls):
            self._link(call)
        self._link_remote_calls()

    def _link(self, call: _Call) -> None:
        report, attempts = call.report, self._reports[call.actor].attempts
        for key in report.waits.started:
            if key not in self._by_key and (attempt := attempts.get(key)) and attempt.targets:
                self._by_key[key] = [self._unseen_attempt(self._names[call.actor], key, attempt)]
            call.waits_for += self._by_key.get(key, ())
        call.needs += [needed for key in report.waits.needed for needed in self._by_key.get(key, ())]
        if report.needs is not None:
            call.needs.append((call.actor, report.needs))
        if report.state == WITH_RANKS:
            for rank, actor in enumerate([call.actor, *self._reports[call.actor].followers]):
                if found := self._by_id.get(call_id(report.key, report.node, rank)):
                    call.waits_for.append(found)
                    call.needs.append(found)
                elif actor in self._actors:
                    absent = CallReport(report.key, report.method, None, _NOT_IN_CALL, node=report.node, rank=rank)
                    call.waits_for.append(self._add_unseen(self._names[call.actor], actor, absent))

    def _link_remote_calls(self) -> None:
        """Put each `.remote()` call beneath the calls that await it, and beneath the one that made it.

        The call that made it may be waiting in a way that cannot be seen, such as `ray.get`. But only an `await` proves
        a need.
        """
        callers: dict[str | None, list[_Call]] = defaultdict(list)  # The calls of a batch share their step.
        waiters: dict[ReferenceId | None, list[_Call]] = defaultdict(list)
        for call in self._calls:
            if call.report.step:
                callers[call.report.step].append(call)
            for awaited in call.report.waits.started_references:
                waiters[awaited].append(call)
        # Actors that share a process each report all of its relays, so merge those first.
        relays = {
            key: (relay, one.attempts[key]) for one in self._reports.values() for key, relay in one.relays.items()
        }
        served: dict[ReferenceId | None, list[_Call]] = {}
        for key, (((process, step), reference), attempt) in relays.items():
            above = [*dict.fromkeys([*callers[step], *waiters[reference]])]
            caller = self._names[above[0].actor] if above else process
            if key not in self._by_key and attempt.targets:
                self._by_key[key] = [self._unseen_attempt(caller, key, attempt)]
            served[reference] = self._by_key.get(key, [])
            for call in served[reference]:
                call.caller = caller
            for call in above:
                call.waits_for += served[reference]
        for reference, above in waiters.items():
            if reference and reference not in served:
                self._link_unserved(reference, above)
        for call in self._calls:
            call.needs += [one for needed in call.report.waits.needed_references for one in served.get(needed, ())]

    def _link_unserved(self, reference: ReferenceId, waiters: Sequence[_Call]) -> None:
        """Stand in for a `.remote()` call whose actor is not running. Only Ray knows the call's method."""
        actor, id = reference
        if actor in self._actors and self._actors[actor].state in _NOT_SERVING:
            report = CallReport((int(id, 16), 0), f"{self._actors[actor].class_name}.<method>.remote", None, "")
            unseen = self._add_unseen(self._names[waiters[0].actor], actor, report)
            for call in waiters:
                call.waits_for.append(unseen)

    def _unseen_attempt(self, caller: str, key: CallKey, attempt: AwaitedAttempt) -> _Call:
        """Stand in for an attempt that only its caller has reported, on the actor that is likeliest to hold it up."""

        def is_healthy(target: AwaitedNode) -> bool:
            is_running = (actor := self._actors.get(target.actor)) is not None and actor.state == "running"
            return is_running and (target.actor, target.group) not in self._blockers

        target = min(attempt.targets, key=is_healthy)
        sent = "in transit" if is_healthy(target) else "waiting for its loop to read it"
        state = sent if attempt.is_sent else "waiting to be sent"
        return self._add_unseen(caller, target.actor, CallReport(key, target.method, target.group, state))

    def _add_unseen(self, caller: str, actor: str, report: CallReport) -> _Call:
        """Add a call that its own actor has not reported. If the actor is not running, the call's state says so."""
        if (record := self._actors.get(actor)) is None:
            report = report._replace(state="waiting for an actor that has died")
        elif record.state in _NOT_SERVING:
            reason = f": {record.reason}" if record.reason else ""
            report = report._replace(state=f"waiting for its actor, which is {record.state}{reason}")
        self._calls.append(call := _Call(actor, report, caller))
        return call

    def _behind(self, call: _Call) -> _Call | None:
        blocker = self._blockers.get((call.actor, call.report.group))
        if blocker is None and call.report.needs is not None:
            return next(iter(self._holders.get((call.actor, call.report.needs), ())), None)
        # Rank 0 is expected to block, and its own call is beneath the mesh call already.
        return None if blocker is call or blocker in call.waits_for else blocker

    def records(self) -> Iterable[CallRecord]:
        needs: dict[Hashable, list[Hashable]] = {call: call.needs for call in self._calls}
        # A slot whose holder has not been reported may be freed at any time.
        full: dict[Hashable, list[_Call]] = {
            (actor, slots): holders for (actor, slots), holders in self._holders.items() if len(holders) >= slots.limit
        }
        on_cycle = deadlocked(needs, full)
        for call in self._calls:
            report, place, behind = call.report, call.report.place, self._behind(call)
            yield CallRecord(
                call.id,
                report.method,
                call.actor,
                report.group,
                report.state,
                report.age,
                call.caller,
                place.file if place else None,
                place.line if place else None,
                place.function if place else None,
                place.source if place else None,
                report.stack,
                tuple([other.id for other in call.waits_for]),
                behind.id if behind else None,
                call in on_cycle,
                report.actor_key,
            )
