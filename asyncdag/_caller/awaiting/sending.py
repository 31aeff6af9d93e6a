"""Sending one piece: finding its plan by its shape, and saying where the values that it takes are held."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self, cast

from ..._actor.edges import Heading
from ..._actor.records import MAX_SPANS
from ..._codec.payloads import BufferPayload, Payload
from ..._codec.values import encode
from ..._graph.planning import LANES
from ..._graph.shapes import FrozenPath, RecallShape, Use, Words
from ..._observe import timelines
from ..._protocol.addresses import CALLER_LOOP_PORT, LOOP_PORT
from ..._protocol.messages import Readers, Release
from ..._transport import service
from ..._transport.links import Link
from ..deployments.attempts import Attempt
from ..deployments.endpoints import Endpoint, Targets
from ..executions.attempting import Attempter
from ..pools.members import Member
from ..pools.pools import Pool
from .agendas import Agenda
from .executors import Shaped


class Stale(Exception):
    """A piece cannot be sent after all: a value that it takes has been lost, or a pool has yet to catch up."""


@dataclass(slots=True)
class Recall:
    """What one piece takes from another."""

    index: int
    paths: list[FrozenPath]
    early: bool
    """Whether the two were bound in one stretch."""
    last: bool = False
    """Whether it was sent as the last reader, so that nothing is held afterwards."""


class Signal:
    """Stands in for an attempt's future. It calls at once, which saves each step a turn of the loop."""

    __slots__ = ("callback",)

    callback: Callable[[BaseException | None], None] | None

    def done(self) -> bool:
        return self.callback is None

    def set_result(self, outcome: BaseException | None) -> None:
        if self.callback is not None:
            self.callback(outcome)

    set_exception = set_result


class Sender(Attempter):
    """The half of a piece that makes its attempts."""

    # What cutting gives it
    words: Words = ()
    uses: Sequence[Use] = ()
    constants: Sequence[Payload] = ()
    """Both as in `PiecePlan`, but only calls have constants."""
    variables: Payload = None
    digests: Mapping[int, object] = MappingProxyType({})
    """For each call that has a key: its digest, or until that is known, the piece that brings the key."""
    usable = holds = False
    """Whether the function can still use its last node, and whether that node's loop is to hold the value."""

    detailed = True
    attempt = None
    shaped: Shaped | None = None
    signal: Signal | None = None
    runs = spent_when_sent = pauses = 0
    sent_once = False
    """Whether its attempt is sure to be its last, so that what it is sent need not be kept."""
    fetched: Attempt | None = None
    """The first attempt that succeeded."""
    blocker: Self | None = None
    """The source that it is waiting for, in order to be sent."""

    # Where its value is held, from when it has been sent
    link: Link | None = None
    endpoint: Endpoint | None = None
    member: Member | None = None
    """If that is on a pool, it has a claim on the replica."""
    key = 0

    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda
        # The first has the execution's, so that its messages need say no more of that than a fixed graph's do.
        self.number, agenda.spare_number = agenda.spare_number or agenda.executor.scopes.new_number(), 0
        self.sources: dict[Self, Recall] = {}
        self.readers: dict[Self, None] = {}
        """Those that have not finished."""

    def advance(self) -> None:
        raise NotImplementedError

    @property
    def streams(self) -> bool:
        return self.uses[-1].streams

    @property
    def targets(self) -> Targets:  # type: ignore[override]
        """Most attempts find their route without them."""
        assert self.shaped is not None
        return [self.uses[node].target for node in self.shaped.target_nodes]

    def send(self, callback: Callable[[BaseException | None], None]) -> None:
        """Make an attempt. Each source must have been sent."""
        graph, uses = self.agenda.executor, self.uses
        shape = self.words, self.holds, self._recall_shapes() if self.sources else ()
        if (shaped := graph.shapes.get(shape)) is None:
            shaped = graph.add_shape(shape, uses)
        else:
            shaped.used = True
        if self.members and shaped is not self.shaped:
            self.release_replicas()
        self.shaped, self.executor, self.plan = shaped, shaped.executor, shaped.plan
        if shaped.executor.pool_targets:
            self._prepare_choices(shaped)
        self.signal = signal = Signal()
        signal.callback = callback
        self.start_attempt(self, signal).execution = self.agenda.execution.number  # type: ignore[arg-type]

    def _prepare_choices(self, shaped: Shaped) -> None:
        sources, targets = list(self.sources), self.targets
        for target in targets:
            if (catching_up := target.catching_up) is not None:
                resume = self.pause()
                catching_up.add_done_callback(lambda _: service.post(self.agenda.loop, resume))  # noqa: B023
                raise Stale
        given = {position: cast(Member, sources[index].member) for position, index in shaped.recalled}
        self.given = given | {position: self.agenda.pin(cast(Pool, targets[at])) for position, at in shaped.pinned}
        if shaped.keyed:
            self.keys = {position: cast(int | None, self.digests[call]) for position, call in shaped.keyed}

    def choose_again(self) -> None:
        """Move the execution off the replicas that its attempt has failed on."""
        for _, target in self.shaped.pinned if self.shaped else ():
            self.agenda.pin(cast(Pool, self.targets[target]), self.avoided)

    def pause(self) -> Callable[[], None]:
        """Keep it from being sent, until what this returns is called."""
        self.pauses += 1

        def resume() -> None:
            self.pauses -= 1
            self.agenda.touch_from_anywhere(self)

        return resume

    def _recall_shapes(self) -> tuple[RecallShape, ...]:
        shapes: list[RecallShape] = []
        apart = 0
        for source in self.sources:
            use, member, lane = source.uses[-1], source.member, None
            if member is not None and (use.spread or use.keyed or member is not self.agenda.pin(use.target)):
                # A lane each, as far as they go, so that the shape does not depend on which replicas were picked.
                apart += 1
                lane = apart if apart <= LANES else LANES + 1 + member.slot
            shapes.append((use.key, lane, use.streams and source._is_shared()))
        return tuple(shapes)

    def _is_shared(self) -> bool:
        """Return whether this stream, or one that it is made from, has several readers."""
        streams = [self]
        while streams:
            if len((stream := streams.pop()).readers) > 1:
                return True
            streams += [source for source in stream.sources if source.streams]
        return False

    def inputs(self, attempt: Attempt) -> tuple[Heading, Sequence[Payload]]:
        """It is called at the moment of sending."""
        agenda, shaped, feeds = self.agenda, self.shaped, self.constants
        assert shaped is not None
        self.sent_once = shaped.sent_once
        if self.sources:
            if not all(source.is_held() for source in self.sources):
                raise Stale
            self.sent_once &= all(source.sent_once or source.fetched for source in self.sources)
            feeds = [*[self._order(*entry) for entry in self.sources.items()], *feeds]
        payloads = [*map(feeds.__getitem__, shaped.fed)]
        if self.sent_once:
            for payload in payloads:
                if type(payload) is BufferPayload:
                    payload.sends_left = 1
        elif shaped.executor.keeps:
            self.keep_outputs(attempt)
            self.spent_when_sent = agenda.budget.spent
        if self.holds:
            self._note_holder(attempt, shaped)
        if agenda.executor.trace and len(agenda.executor.traced) < MAX_SPANS:
            recalled = [(source.number, len(source.uses) - 1) for source in self.sources]
            agenda.executor.traced[self.number] = timelines.Piece(self.plan, recalled)
        context = agenda.execution.context(attempt.id, self.runs, self.number)
        self.runs += 1
        return (attempt.id, self.replicas, context, self.variables), payloads

    def _order(self, source: Self, recall: Recall) -> Payload:
        if source.streams:
            return encode((source.key, self.number))
        # A node that has just been dropped may have a reader in the stretch that has yet to be cut.
        recall.last = self.sent_once and not source.usable and len(source.readers) == 1 and not self.agenda.is_binding()
        return encode((source.key, recall.paths, recall.last, recall.early))

    # Its held value

    def _note_holder(self, attempt: Attempt, shaped: Shaped) -> None:
        placement = attempt.route.placements[shaped.last_site]
        self.link, self.endpoint, self.key = placement.link, placement.endpoint, attempt.id
        if (position := self.plan.sites[shaped.last_site].pool) is not None:
            self.member = self.members[position]
            self.member.claims += 1
        if self.readers:
            self.name_readers()
            self.unblock_readers()

    def unblock_readers(self) -> None:
        for reader in self.readers:
            if reader.blocker is self:
                self.agenda.touch(reader)

    def is_held(self) -> bool:
        """Return whether its value is, or will be, where a reader that was sent now would look."""
        if (link := self.link) is None or not link.open:
            return False
        return self.endpoint is None or link.address is None or not self.endpoint.has_outlived(link.address)

    def name_readers(self) -> None:
        if self.link is not None and self.streams:
            self.link.send_now(Readers(_port(self.link), self.key, [reader.number for reader in self.readers]))

    def release(self) -> None:
        """Have its loop let go of its value, as soon as that can no longer be on its way there."""
        link, self.link = self.link, None
        if self.member is not None:
            member, self.member = self.member, None
            member.unclaim()
        if link is None or not link.open:
            return
        message = Release(_port(link), [self.key])
        if (attempt := self.attempt) is not None and attempt.in_flight:
            # At the next turn: if it drains because its deployment closes, the order to cancel has to go first.
            attempt.on_drained = functools.partial(service.post, self.agenda.loop, link.send_now, message)
        else:
            link.send(message)
            self.agenda.writer = self.deployment.hub.writer


def _port(link: Link) -> int:
    return LOOP_PORT if link.address else CALLER_LOOP_PORT
