"""A piece: nodes that stand or fall together, as the function can use only the last, and nothing else reads the rest.

So one attempt, with its one outcome, serves them all. What the function awaits is the end of a piece too.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from ..._codec.failures import Failure
from ..._routing.keys import OpenKey, digest
from ..deployments.deployments import RETIRED
from .agendas import Agenda, MakeError
from .budgets import ended_lives
from .sending import Sender, Stale
from .states import DONE, FAILED, RUNNING, STUMBLED, WAITING, used_too_late, was_cancelled


class Watcher(Protocol):
    def notify(self, piece: Piece) -> bool:
        """The piece has finished, or its stream has begun. Return whether the watcher is about to touch it."""


class Piece(Sender):
    state = WAITING
    size = 0
    """How many live nodes it counts as."""
    cells: Sequence[list[Any]] = ()
    """Where the values that it brings to the function go."""
    open_key: OpenKey
    """If they are the parts of a key, that key."""
    returns = False
    """Whether its stream ends in a `Return`, which waits for the function to take the items before it."""
    error: MakeError | None = None
    cancelled = shown = spurned = delivered = False
    """`spurned` says that a reader has failed or been cancelled, and `delivered` that the function has had an item."""
    summary: str | None = None
    """Of the exception that its attempt ended in."""
    shown_endings: frozenset[str | None] = frozenset()
    """For a stream: the summaries of the exceptions that its readers have shown, which may be its own."""
    keepers = 0
    """How many finished readers may need it again, to be rebuilt."""
    _settled = False
    _raised: BaseException | None = None

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.watchers: list[Watcher] = []
        agenda.pieces[self] = None
        agenda.running += 1

    @property
    def finished(self) -> bool:
        return self.state is DONE or self.state is FAILED

    @property
    def has_calls(self) -> bool:
        """Whether it does more than bring held values to the function."""
        return len(self.uses) > len(self.sources)

    def advance(self) -> None:
        if not self._settled:
            if self.state is DONE:
                self._settle()
            elif self.error is not None:  # a source's
                self._fail(self.error)
            elif self.state is STUMBLED:
                self._recover()
        if not (self.watchers or self.readers):
            self._review()
        if self.state is WAITING and not self.pauses and (not (self.sources or self.digests) or self._can_be_sent()):
            self.state = RUNNING
            try:
                self.send(self._hear)
            except Exception as error:
                self._hear(error)

    # Starting

    def _can_be_sent(self) -> bool:
        self.blocker = None
        for source in reversed(self.sources):  # the newest is the likeliest to be behind
            if source.is_held():
                continue
            self.blocker = source
            if source.state is not DONE:
                return False
            if source.link is None or source.endpoint is None:
                self._originate(functools.partial(used_too_late, source.uses[-1].name))
                return False
            if (failure := self.agenda.why_lost(source.link, source.endpoint, self)) is None:
                return False
            lives, source.link = ended_lives([(source.link, source.endpoint)]), None  # there is nothing to release
            source._retry(failure, lives)
        return self.blocker is None and (not self.digests or self._has_keys())

    def key_pieces(self) -> list[Piece]:
        """Return those that bring the keys which it has yet to take."""
        return [piece for piece in self.digests.values() if type(piece) is Piece]

    def notify(self, piece: Piece) -> bool:
        """As a watcher of one of those."""
        self.agenda.touch(self)
        return False

    def _has_keys(self) -> bool:
        pieces = self.key_pieces()
        if failed := [piece.error for piece in pieces if piece.error is not None]:
            self._fail(failed[0])
        if failed or any(piece.fetched is None for piece in pieces):
            return False
        try:
            self.digests = {call: p.as_key() if type(p) is Piece else p for call, p in self.digests.items()}
        except Exception as error:
            self._hear(error)
            return False
        for piece in pieces:
            piece.watchers.remove(self)
            self.agenda.touch(piece)
        return True

    def as_key(self) -> int | None:
        assert self.fetched is not None
        result = self.result(self.fetched)
        return digest(self.open_key.filled([result] if len(self.cells) == 1 else result))

    def _hear(self, error: BaseException | None) -> None:
        """Its attempt has concluded, or begun its stream, or could not be sent."""
        attempt = self.attempt
        touched = False
        if error is not None or attempt is None or attempt.failure is not None or attempt.returned is not None:
            self.state, self._raised = STUMBLED, error
        elif not attempt.concluded:
            self._notify()
            return
        else:
            self.state = DONE
            if self.holds and self.streams and (site := self.result(attempt)):  # its readers raise what it did
                attempt.blamed = self.deployment.link_to(site)
            if self.fetched is None:  # or else it has been rebuilt
                self.fetched = attempt
                for watcher in self.watchers:
                    touched |= watcher.notify(self)
        if self.signal is not None:
            self.signal.callback = None
        if not touched:
            self.agenda.touch(self)

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher.notify(self)

    def deliver(self) -> None:
        """Put the values that it has brought in their cells. Only the first in a cell counts."""
        if cells := self.cells:
            assert self.fetched is not None
            result = self.result(self.fetched)
            if len(cells) == 1:
                cells[0].append(result)
            else:
                for cell, value in zip(cells, result, strict=True):
                    cell.append(value)
            self.cells = ()

    # Failing, and running again

    def _recover(self) -> None:
        attempt, raised, self._raised = self.attempt, self._raised, None
        self.unload()
        if type(raised) is Stale:
            self._reset()
        elif raised is not None:
            self._originate(lambda: raised)
        elif attempt is not None and attempt.failure is not None:
            failure = attempt.failure
            if attempt.taken:
                self._retry(failure, ended_lives([(p.link, p.endpoint) for p in attempt.route.placements]))
            elif self.may_go_elsewhere(attempt):
                self._run_again(self._entangled(), failure)
            else:
                self._originate(failure.error)
        elif attempt is not None:
            self.returns = bool(self.watchers) and self._has_unread_items()
            if not self.returns:
                self.give_result()
            self._fail(asyncio.CancelledError)

    def give_result(self) -> None:
        assert self.attempt is not None
        self.agenda.interrupt(functools.partial(self.result, self.attempt))

    def _retry(self, failure: Failure, lives: set[str]) -> None:
        pieces = self._entangled()
        may_repeat = not any(piece.delivered or piece._has_unread_items() for piece in pieces)
        if may_repeat and self.agenda.budget.allows(failure, self.spent_when_sent, lives):
            self._run_again(pieces, failure)
            if delay := self.agenda.execution.note_retry(self.agenda.budget.spent):
                self.agenda.loop.call_later(delay, self.pause(), context=contextvars.Context())
        else:
            self.summary = failure.exception and failure.exception.summary
            self._originate(failure.error)

    def _has_unread_items(self) -> bool:
        return bool(self.attempt and self.attempt.inbox and self.attempt.inbox.items)

    def _entangled(self) -> list[Piece]:
        """Return what must start again with it: the readers that wait for it, and the streams that it has read."""
        found, pieces = {self}, [self]
        for piece in pieces:
            # Those that read a value which had come need nothing more of it, and nor do those that are done.
            waiting = piece.readers if piece.state is not DONE or piece.streams else ()
            readers = [reader for reader in waiting if reader.state is not DONE]
            streams = [source for source in piece.sources if source.streams and piece.attempt and piece.attempt.taken]
            for other in (*readers, *streams):
                if other not in found and other.state is not WAITING and other.state is not FAILED:
                    found.add(other)
                    pieces.append(other)
        return pieces

    def _run_again(self, pieces: list[Piece], failure: Failure) -> None:
        """Without retries, this piece was not taken, but nodes of the others may have run."""
        if not self.agenda.executor.keeps and any(piece._may_have_begun() for piece in pieces[1:]):
            self._originate(failure.error)
            return
        for piece in reversed(pieces):
            piece.unload()
            if failure is not RETIRED:
                piece.choose_again()
            piece._reset()
        if (attempt := self.attempt) is not None and self.must_drain(attempt):
            attempt.on_drained = functools.partial(_call_all, self.pause(), attempt.on_drained)

    def _may_have_begun(self) -> bool:
        """Return whether a reader may have run a node, though one of the values that it takes has not come."""
        if self.attempt is None or not self.attempt.taken:
            return False
        calls = [node for node in self.plan.nodes if not node.is_internal]
        takes_all = len(calls) == 1 and all(edge.source == calls[0].id for edge in self.plan.outputs)
        return self.state is DONE or any(source.streams for source in self.sources) or (bool(calls) and not takes_all)

    def _reset(self: Self) -> None:
        self._stop()
        if self._settled:
            self._settled = False
            self.agenda.running += 1
            for source in self.sources:
                source.keepers -= 1
                source.readers[self] = None
                self.error = self.error or source.error
        self.state = WAITING
        self.agenda.touch(self)

    def _stop(self) -> None:
        if self.signal is not None:
            self.signal.callback = None
        self.abandon()
        self.release()

    def _originate(self, error: MakeError) -> None:
        if self.shown:
            self.show()
        else:
            self.agenda.unshown[self] = error
        self._fail(error)

    def _fail(self, error: MakeError) -> None:
        self.state, self.error = FAILED, error
        if self.signal is not None:
            self.signal.callback = None
        for reader in self.readers:
            reader.error = reader.error or error
            self.agenda.touch(reader)
        if self.attempt is not None and not self.agenda.loop.is_closed():
            self.deployment.abandon(self.attempt)  # its items so far can still be read
        self.release()
        self._notify()
        if self._settled:  # its value was lost afterwards
            self._let_sources_go()
        else:
            self._settle()
        self.agenda.touch(self)

    def show(self) -> None:
        """Note that a wait which depended on it has raised or been cancelled."""
        pieces = [self]
        while pieces:
            if not (piece := pieces.pop()).shown and piece.state is not DONE:
                piece.shown = True
                self.agenda.unshown.pop(piece, None)
                pieces += (*piece.sources, *piece.key_pieces())
            if piece.summary and piece.shown:
                for source in piece.sources:
                    source.shown_endings |= {piece.summary}

    def repeats_what_was_shown(self) -> bool:
        """Return whether it failed as another reader of its stream did, by that stream's exception."""
        return any(source.streams and self.summary in source.shown_endings for source in self.sources)

    def cancel(self) -> None:
        """Cancel it, unless it has finished or something needs it."""
        if not (self.finished or self.readers or self.watchers):
            self.cancelled = True
            self._fail(functools.partial(was_cancelled, self.uses[-1].name, self.streams))

    def abort(self) -> None:
        if not self.finished:
            self._fail(asyncio.CancelledError)

    # Ending

    def _settle(self: Self) -> None:
        agenda, succeeded = self.agenda, self.state is DONE
        self._settled, self.blocker = True, None
        agenda.running -= 1
        if self.members:
            self.release_replicas()
        for piece in self.key_pieces() if self.digests else ():
            piece.watchers.remove(self)
            piece.cancel()
            agenda.touch(piece)
        if self.readers:
            self.unblock_readers()
        for source, recall in self.sources.items():
            del source.readers[self]
            source.name_readers()
            if not succeeded:
                source.spurned |= self.has_calls
            elif agenda.executor.keeps:
                source.keepers += 1
            elif recall.last:
                source.link = None
            agenda.touch(source)
        if not (succeeded and agenda.executor.keeps):
            self.shaped, self.constants = None, ()
            if succeeded:
                self.sources = {}

    def _review(self) -> None:
        """Nothing waits for it."""
        if self._settled:
            if not self.usable:
                self.agenda.live -= self.size
                self.size = 0
                if not self.keepers:
                    self._retire()
        elif not self.usable or self.agenda.returned:
            if self.streams and self.keepers and not self.usable:  # closed, in such a way that it can run again
                self._stop()
                self.state = DONE
                self.advance()
            elif self.spurned or (self.streams and not self.uses[-1].eager):
                self.cancel()

    def _retire(self) -> None:
        if self.agenda.pieces.pop(self, self) is None:
            if self.holds:
                self.release()
            if self.cached_on:
                self.forget_outputs()
            if self.sources and self.state is DONE:
                self._let_sources_go()

    def _let_sources_go(self) -> None:
        for source in self.sources:
            source.keepers -= 1
            self.agenda.touch(source)
        self.sources = {}

    def dispose(self) -> None:
        """The execution is over."""
        if not self.finished:
            self.state, self.error = FAILED, asyncio.CancelledError
            self._notify()
        self._stop()
        self.release_replicas()
        self.forget_outputs()
        self.sources, self.readers, self.shaped, self.constants, self.blocker = {}, {}, None, (), None


def _call_all(*callbacks: Callable[[], object] | None) -> None:
    for callback in filter(None, callbacks):
        callback()
