"""`Rebalancer`, which moves attempts that have not started from a busy replica to one that can start them sooner.

An attempt is always sent at once, so the caller holds nothing back that another call might be waiting for. If the
attempt then has to wait on its replica, the rebalancer takes it back: this is work stealing, done by the caller. The
rebalancer takes a *look* at the attempts from a timer, so those that end within a few milliseconds are never examined.

An attempt moves to a replica that has *overtaken* it, by finishing an attempt that was sent much later, or to one that
confirms that it has room. Both kinds of evidence take other processes' work into account. The old replica must agree,
by making an offer (see `_worker/backlog.py`).

Asking for room costs a control call, so the rebalancer normally asks only the replicas that have far less of this
process's work. Now and then it also asks a replica that seems just as busy, which the code calls a *guess*.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple, cast

import anyio

from .._interfaces import ActorRef, Gone
from .._transport import service
from .._transport.link import Link
from .._wire.failures import Failure
from .._wire.messages import Moved
from .._worker.offers import NO_OFFER, Offer, OfferRequest, has_room, make_offer
from .deployments.deployment import Deployment
from .moves import MovableRunner, MoveCandidate
from .replica_choice import ReplicaChoice
from .replicas import Replica, ReplicaSet

_MIN_SECONDS, _MAX_SECONDS = 0.002, 0.1
"""The bounds of the time between two looks. Within them, that time is an eighth of the oldest attempt's age."""
_MAX_PAUSE_SECONDS = 0.25
"""The longest pause of the exponential backoff, which grows while the looks move nothing."""
_GUESS_SECONDS, _GUESS_PAUSES = 0.05, 8
"""A guess is made only for an attempt that is this old, and only once in this many pauses of the backoff."""
_START_SECONDS = 1.0
"""For how long an attempt waits for its own replica to start or answer, although it could run on another."""
_ANSWER_SECONDS = 1.0
_MAX_ATTEMPTS, _MAX_REPLICAS = 512, 8
"""How many of the oldest attempts one look considers, and how many replicas it asks for an offer."""


class _PendingOffer(NamedTuple):
    """A request for an offer that is on its way, with what is needed to act on the answer."""

    request: OfferRequest
    link: Link
    """The link to the partition that was asked."""
    destination: Replica
    work: dict[int, MoveCandidate]
    """By attempt id."""


class Rebalancer:
    """Watches the attempts that one deployment has on pools. Its methods run on the deployment's loop."""

    __slots__ = (
        "_asked_at",
        "_deployment",
        "_guess_at",
        "_is_active",
        "_offers",
        "_overtook",
        "_pause",
        "_pending_offers",
        "_resume_at",
        "_started",
        "_up_since",
        "_watched",
    )

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._watched: dict[ReplicaChoice, tuple[MovableRunner, object]] = {}
        """The runner and the input source of each attempt that may still move, oldest first."""
        self._started: dict[ReplicaChoice, set[int]] = {}
        """For some of those attempts: the positions at which they are known to have started."""
        self._overtook: dict[str, float] = {}
        """For each replica, by `Endpoint.serial`: when the attempt that last succeeded there was sent."""
        self._asked_at: dict[str, float] = {}
        """For each replica: when it was last tried as a destination, so that all the replicas are tried in turn."""
        self._up_since: dict[str, float] = {}
        """For each replica: when it was first seen to be up, while some attempt was waiting to be sent elsewhere."""
        self._is_active = False
        """Whether a look is scheduled, or will be when the pending offers have been answered."""
        self._pending_offers = 0
        self._offers = itertools.count(1)
        self._pause = self._resume_at = self._guess_at = 0.0

    def watch(self, choice: ReplicaChoice, runner: MovableRunner, source: object) -> None:
        """Begin to watch a runner's new attempt, until the choice calls `forget`."""
        choice.watcher = self
        self._watched[choice] = runner, source
        if not self._is_active:
            self._look_later(_MIN_SECONDS)

    def forget(self, choice: ReplicaChoice, succeeded: bool) -> None:
        self._watched.pop(choice, None)
        if self._started:
            self._started.pop(choice, None)
        if succeeded:
            for member in choice.members:
                self._overtook[member.endpoint.serial] = choice.chosen_at

    def _look_later(self, seconds: float) -> None:
        self._deployment.loop.call_later(seconds, self._look, context=contextvars.Context())
        self._is_active = True

    def _look(self) -> None:
        self._is_active = False
        if self._deployment.closed or not self._watched:
            self._up_since.clear()
            return
        now, oldest = perf_counter(), next(iter(self._watched))
        age = now - oldest.chosen_at
        try:
            if age >= _MIN_SECONDS and now >= self._resume_at:
                self._rebalance(oldest, now)
        finally:
            self._is_active = True
            if not self._pending_offers:
                self._look_later(min(max(age / 8, _MIN_SECONDS), _MAX_SECONDS))

    # Deciding what to move

    def _rebalance(self, oldest: ReplicaChoice, now: float) -> None:
        runner, _ = self._watched[oldest]
        partitions = runner.plan.partitions
        pools = {
            p.pool: cast(ReplicaSet, runner.targets[cast(int, p.target)]) for p in partitions if p.pool is not None
        }
        guesses = now >= max(self._guess_at, oldest.chosen_at + _GUESS_SECONDS)
        shared = [pool for pool in set(pools.values()) if len(pool.members) > 1]
        healthy = {pool: pool.healthy() for pool in shared if guesses or self._is_uneven(pool, oldest.chosen_at, now)}
        if not healthy:
            return
        groups: dict[tuple[Replica, int, bool], list[MoveCandidate]] = {}
        for choice, (runner, source) in list(itertools.islice(self._watched.items(), _MAX_ATTEMPTS)):
            if (attempt := runner.attempt) is None or now - choice.chosen_at < _MIN_SECONDS:
                break
            positions = runner.plan.entrances.keys() - self._started.get(choice, ()) if attempt.in_flight else pools
            candidates = [MoveCandidate(attempt, at, pools[at], choice, runner, source) for at in positions]
            movable = [work for work in candidates if work.can_move()]
            if not movable:
                del self._watched[choice]
            for work in movable:
                if work.pool in healthy:
                    key = choice.members[work.position], work.position, attempt.in_flight
                    groups.setdefault(key, []).append(work)
        self._back_off(now, guesses)
        for (replica, _, is_sent), group in groups.items():
            others = [other for other in healthy[group[0].pool] if other is not replica]
            if others and not is_sent:
                self._move_unsent(replica, others, group, now)
            elif others and self._pending_offers < _MAX_REPLICAS:
                self._move_sent(replica, others, group, now, guesses)

    def _back_off(self, now: float, has_guessed: bool) -> None:
        if has_guessed:
            self._guess_at = now + _GUESS_PAUSES * self._pause
        self._resume_at = now + self._pause
        self._pause = min(max(2 * self._pause, _MIN_SECONDS), _MAX_PAUSE_SECONDS)

    def _is_uneven(self, pool: ReplicaSet, oldest: float, now: float) -> bool:
        """Return whether any attempt might move. If the pool is balanced, its attempts need not be examined."""
        members = pool.members
        if any(member.endpoint.busy and member.endpoint.address is None for member in members):
            return True
        most = max(member.endpoint.busy for member in members)
        return any(2 * one.endpoint.busy < most or self._has_overtaken(one, oldest, now) for one in pool.healthy())

    def _has_overtaken(self, replica: Replica, chosen_at: float, now: float) -> bool:
        """Return whether a replica has finished an attempt that was sent in the second half of another one's wait."""
        return self._overtook.get(replica.endpoint.serial, 0.0) > (chosen_at + now) / 2

    def _move_unsent(self, replica: Replica, others: Sequence[Replica], group: list[MoveCandidate], now: float) -> None:
        """Move attempts that are waiting in this process, for their replica to start or to take earlier inputs."""
        settled = [
            other for other in others if now - self._up_since.setdefault(other.endpoint.serial, now) >= _START_SECONDS
        ]
        is_down = replica.endpoint.address is None
        for work in group:
            route = work.attempt.route
            destination = min(others if route.ready else settled, key=_load, default=None)
            if destination is None or route.is_open() or self._deployment.retired or not work.can_move():
                continue
            if (is_down or 2 * _load(destination) < _load(replica)) and work.move_unsent(destination):
                self._note_move(work)

    def _move_sent(
        self, replica: Replica, others: Sequence[Replica], group: list[MoveCandidate], now: float, guesses: bool
    ) -> None:
        """Choose a destination for attempts that have been sent to `replica`, and ask that replica to offer them."""
        if quicker := [other for other in others if self._has_overtaken(other, group[0].choice.chosen_at, now)]:
            destination = min(quicker, key=_load)
            group = [work for work in group if self._has_overtaken(destination, work.choice.chosen_at, now)]
        elif (lighter := [other for other in others if 2 * _load(other) < _load(replica)]) or guesses:
            destination = min(lighter or others, key=lambda other: self._asked_at.get(other.endpoint.serial, 0.0))
        else:
            return
        routes = {work.attempt.id: route for work in group if (route := work.route_to(destination))}
        wanted = {one.attempt.id: one for one in group if one.attempt.id in routes and routes[one.attempt.id].installed}
        if routes and not wanted:
            self._guess_at = 0.0  # Try the same destination again, once the plan is installed there.
            return
        self._asked_at[destination.endpoint.serial] = perf_counter()
        if not wanted:
            return
        first = next(iter(wanted.values()))
        partition = first.runner.plan.entrances[first.position][0].target_partition
        here, there = first.attempt.route.placements[partition], routes[first.attempt.id].placements[partition]
        kept = {attempt_id for attempt_id, work in wanted.items() if work.sent_inputs()}
        request = OfferRequest(here.port, next(self._offers), list(wanted), kept, _share(replica, destination, others))
        asking = _ask(replica.endpoint.ref, request, destination.endpoint.ref, None if quicker else there.port)
        pending = _PendingOffer(request, cast(Link, here.link), destination, wanted)
        deliver = functools.partial(service.post, self._deployment.loop, self._on_offer, pending)
        service.start(asking).add_done_callback(deliver)
        self._pending_offers += 1

    # Acting on an offer

    def _on_offer(self, pending: _PendingOffer, future: concurrent.futures.Future[Offer]) -> None:
        deployment = self._deployment
        self._pending_offers -= 1
        if deployment.closed:
            return
        offer = NO_OFFER if future.cancelled() or future.exception() else future.result()
        try:
            self._accept(pending, offer)
        except BaseException as error:  # The old replica may never learn which attempts have moved.
            deployment.close(_failure(error))
            raise
        if not self._pending_offers:
            self._look_later(0.0 if offer.inputs else _MIN_SECONDS)

    def _accept(self, pending: _PendingOffer, offer: Offer) -> None:
        """Move the offered attempts that can still move, and tell the old replica which those were."""
        moved = []
        for attempt_id, inputs in offer.inputs.items():
            work = pending.work[attempt_id]
            try:
                if work.move_sent(pending.destination, inputs or work.sent_inputs() or []):
                    moved.append(attempt_id)
                    self._note_move(work)
            except Exception as error:
                # The new replica may have only some of the inputs. The old one must drop its own all the same.
                moved.append(attempt_id)
                self._deployment.give_up(attempt_id, _failure(error))
                break
        # Answer even if no offer has come, since the replica may have made one that was lost, or may yet make one.
        pending.link.send(Moved(pending.request.port, pending.request.number, moved))
        self._deployment.hub.writer.flush()
        for work in map(pending.work.__getitem__, offer.started):
            if work.choice in self._watched and work.runner.attempt is work.attempt:
                self._started.setdefault(work.choice, set()).add(work.position)

    def _note_move(self, work: MoveCandidate) -> None:
        self._watched.pop(work.choice, None)
        self._watched[work.choice] = work.runner, work.source
        self._pause = self._resume_at = self._guess_at = 0.0


def _failure(error: BaseException) -> Failure:
    return Failure.raised(error, "asyncdag, while it moved work to another replica")


def _load(replica: Replica) -> int:
    return replica.endpoint.busy


def _share(source: Replica, destination: Replica, others: Sequence[Replica]) -> int:
    """Return how many attempts to move: enough to level the two replicas, or to bring the source to the mean."""
    mean = (_load(source) + sum(map(_load, others))) / (len(others) + 1)
    return max(min((_load(source) - _load(destination)) // 2, math.ceil(_load(source) - mean)), 1)


async def _ask(source: ActorRef, request: OfferRequest, destination: ActorRef, port: int | None) -> Offer:
    """On the service loop: ask for an offer. With a `port`, first make sure that the partition there has room."""
    with contextlib.suppress(Gone, TimeoutError):
        with anyio.fail_after(_ANSWER_SECONDS):
            is_worth_it = port is None or await destination.ask(has_room, port)
        if is_worth_it:
            with anyio.fail_after(10 * _ANSWER_SECONDS):
                return await source.ask(make_offer, request)
    return NO_OFFER
