"""The task state actor. It answers no call before its owner's journal has that call.

That is also what fences off an old life of the actor: the journal listens to one life at a time.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from .._caller.handles.actors import Actor
from .._codec.payloads import own
from .._codec.values import decode, encode
from .._interfaces import Payload
from .._protocol import messages
from .._transport.hubs import Hub, current_hub
from .._transport.links import Link, Message
from .serving import Request, Scope, scope_closed
from .stores import Answer, Store, failure


class TaskState(Actor, num_cpus=0, max_restarts=-1):
    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        hub = current_hub()
        hub.ports[messages.STATE_PORT] = Server(hub)
        yield


class Server:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._journal: tuple[Link, int] | None = None
        self._open: dict[int, bool] = {}
        """The scopes and ledgers that the owner has vouched for, and whether each is broken."""
        self._inquiries: dict[int, list[Request]] = {}
        self._scopes: dict[int, Scope] = {}
        self._ledgers: dict[int, dict[int, list[Request]]] = defaultdict(dict)
        """For each ledger: the scopes that it has used, with the `async def` calls that it started in each."""
        self._unanswered: dict[Link, dict[tuple[int, int], Request]] = {}
        self._touched: set[int] = set()
        self._held: list[tuple[Link, tuple[int, int], int, Answer]] = []
        self._batches = 0
        self._unstored: dict[int, tuple[Payload, list[Any]]] = {}

    # From callers

    def _on_request(self, link: Link, message: Message) -> None:
        _, _, port, id, scope, ledger, key, received, number, name, method, attempt, arguments = message
        if link not in self._unanswered:
            self._hub.supersede(link)
            self._unanswered[link] = {}
            link.on_lost[self] = self._lost
        for old_scope, old_id in received:
            self._forget(old_scope, (port, old_id))
        request = Request(link, port, id, scope, ledger, key, (number, name, method, attempt, own(arguments)))
        self._unanswered[link][request.sender] = request
        self._admit(request)

    def _admit(self, request: Request) -> None:
        if request.over:
            return
        unknown = [number for number in (request.scope, request.ledger) if number and number not in self._open]
        if unknown:
            for number in unknown:
                if number not in self._inquiries:
                    self._inquiries[number] = []
                    self._tell_journal(messages.INQUIRE, number)
            self._inquiries[unknown[0]].append(request)
            return
        scope = self._scopes.get(request.scope) or self._add_scope(request.scope, Store())
        standing = scope.serve(request)
        if standing is not request:
            self._unanswered[request.link][request.sender] = standing
        if request.ledger:
            started = self._ledgers[request.ledger].setdefault(request.scope, [])
            if not standing.over:
                started.append(standing)

    def _add_scope(self, number: int, store: Store) -> Scope:
        scope = self._scopes[number] = Scope(store, self)
        scope.broken = self._open[number]
        return scope

    def _forget(self, scope: int, key: tuple[int, int]) -> None:
        if scope in self._scopes:
            self._scopes[scope].store.forget(key)
            self._touch(scope)

    def _on_withdraw(self, link: Link, message: Message) -> None:
        _, _, port, id, scope, may_return = message
        if request := self._unanswered.get(link, {}).pop((port, id), None):
            self._abandon(request, link, may_return)
        self._forget(scope, (port, id))

    def _lost(self, link: Link) -> None:
        for request in self._unanswered.pop(link).values():
            self._abandon(request, link, may_return=True)

    def _abandon(self, request: Request, link: Link, may_return: bool) -> None:
        """Nobody waits for this any more. If its caller may ask again, an `async def` call runs on."""
        if request.over or request.link is not link or (may_return and request.task is not None):
            return
        if scope := self._scopes.get(request.scope):
            scope.withdraw(request)
        request.over = True

    # To callers

    def tell_waiting(self, request: Request) -> None:
        self._touch(request.scope)
        request.link.post((messages.WAITING, *request.sender))

    def answer(self, request: Request, answer: Answer) -> None:
        self._unanswered.get(request.link, {}).pop(request.sender, None)
        self._held.append((request.link, request.sender, request.scope, answer))
        self._touch(request.scope)

    # The journal

    def _touch(self, scope: int) -> None:
        if not self._touched:
            self._hub.loop.call_soon(self._commit)
        self._touched.add(scope)

    def _commit(self) -> None:
        touched, self._touched = self._touched, set()
        held, self._held = self._held, []
        batch = {number: self._scopes[number].store.take_records() for number in touched if number in self._scopes}
        payload = encode(batch, True)
        self._batches += 1
        self._unstored[self._batches] = payload, held
        self._tell_journal(messages.APPEND, self._batches, payload)
        self._hub.settle(alone=True)

    def _tell_journal(self, kind: int, *fields: Any) -> None:
        if self._journal is not None:
            link, port = self._journal
            link.post((kind, port, *fields))

    def _on_attach(self, link: Link, message: Message) -> None:
        _, _, port, journal = message
        self._hub.supersede(link)  # or a slow ATTACH on an older link could take this one's place
        if self._journal is None:
            for number, records in decode(journal).items():
                self._open[number] = False
                store = self._add_scope(number, Store.rebuild(records)).store
                for ledger in store.ledgers():
                    self._open[ledger] = False
                    self._ledgers[ledger][number] = []
        self._journal = link, port
        for number in {*self._open, *self._inquiries}:  # news of any of them may have been lost
            self._tell_journal(messages.INQUIRE, number)
        for number, (payload, _) in self._unstored.items():
            self._tell_journal(messages.APPEND, number, payload)

    def _on_stored(self, link: Link, message: Message) -> None:
        _, held = self._unstored.pop(message[2], (None, ()))
        for caller, sender, scope, answer in held:
            # The owner says that a scope has closed before it says that the scope's records are stored.
            caller.post((messages.ANSWER, *sender, *(answer if scope in self._open else _closed())))
        self._hub.settle(alone=not self._unstored)

    def _on_status(self, link: Link, message: Message) -> None:
        _, _, number, broken = message
        waiting = self._inquiries.pop(number, ())
        if broken is None:
            self._close(number)
            for request in waiting:
                self._unanswered.get(request.link, {}).pop(request.sender, None)
                request.link.post((messages.ANSWER, *request.sender, *_closed()))
            return
        self._open[number] = broken
        if broken and number in self._scopes:
            self._scopes[number].break_barriers()
        for request in waiting:
            self._admit(request)

    def _close(self, number: int) -> None:
        self._open.pop(number, None)
        if scope := self._scopes.pop(number, None):
            scope.close()
        for used, started in self._ledgers.pop(number, {}).items():
            if used in self._scopes:
                self._scopes[used].close_ledger(number, started)
                self._touch(used)

    handlers = {
        messages.REQUEST: _on_request,
        messages.WITHDRAW: _on_withdraw,
        messages.ATTACH: _on_attach,
        messages.STORED: _on_stored,
        messages.STATUS: _on_status,
    }


def _closed() -> Answer:
    return failure(scope_closed(), "a call to a remote object")
