"""The task state actor. It answers no call before its owner's journal has that call.

That is also what fences off an old life of the actor: the journal listens to one life at a time.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import TypeAlias

from .._caller.handles.actors import Actor
from .._codec.payloads import Payload, own
from .._codec.values import decode, encode
from .._protocol.addresses import STATE_PORT
from .._protocol.messages import (
    Append,
    Attach,
    Inquire,
    Message,
    Received,
    Reply,
    StateCall,
    Status,
    Stored,
    Waiting,
    Withdraw,
)
from .._transport.hubs import Hub, current_hub
from .._transport.links import Link, Receiver
from .serving import Request, Scope, scope_closed
from .stores import Answer, Store, failed

_Held: TypeAlias = tuple[Link, tuple[int, int], int, Answer]
"""An answer that waits for the journal, with its link, its sender and its scope."""


class TaskState(Actor, num_cpus=0, max_restarts=-1):
    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        hub = current_hub()
        hub.ports[STATE_PORT] = Server(hub)
        yield


class Server(Receiver):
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
        self._held: list[_Held] = []
        self._committing = False
        self._batches = 0
        self._unstored: dict[int, tuple[Payload, list[_Held]]] = {}

    # From callers

    def _on_call(self, link: Link, call: StateCall) -> None:
        if link not in self._unanswered:
            self._hub.supersede(link)
            self._unanswered[link] = {}
            link.on_lost[self] = self._lost
        _, port, id, scope, ledger, key, received, target, name, method, attempt, arguments = call
        for old_scope, old_id in received:
            self._forget(old_scope, (port, old_id))
        request = Request(link, port, id, scope, ledger, key, (target, name, method, attempt, own(arguments)))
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
                    self._inquire(number)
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

    def _on_received(self, link: Link, message: Received) -> None:
        for scope, id in message.answers:
            self._forget(scope, (message.reply_port, id))

    def _forget(self, scope: int, key: tuple[int, int]) -> None:
        if scope in self._scopes:
            self._scopes[scope].store.forget(key)
            self._touched.add(scope)  # nobody waits for this, so it goes with the next commit

    def _on_withdraw(self, link: Link, message: Withdraw) -> None:
        _, port, id, scope, may_return = message
        if request := self._unanswered.get(link, {}).pop((port, id), None):
            self._abandon(request, link, may_return)
        self._forget(scope, (port, id))
        link.send(Waiting(port, id))  # in place of the answer, for the sake of its credit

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
        request.link.send(Waiting(*request.sender))

    def answer(self, request: Request, answer: Answer) -> None:
        self._unanswered.get(request.link, {}).pop(request.sender, None)
        self._held.append((request.link, request.sender, request.scope, answer))
        self._touch(request.scope)

    # The journal

    def _touch(self, scope: int) -> None:
        if not self._committing:
            self._committing = True
            self._hub.loop.call_soon(self._commit)
        self._touched.add(scope)

    def _commit(self) -> None:
        touched, self._touched, self._committing = self._touched, set(), False
        held, self._held = self._held, []
        batch = {number: self._scopes[number].store.take_records() for number in touched if number in self._scopes}
        payload = encode(batch, True)
        self._batches += 1
        self._unstored[self._batches] = payload, held
        self._append(self._batches, payload)
        self._hub.writer.settle(alone=True)

    def _inquire(self, number: int) -> None:
        if self._journal is not None:
            link, port = self._journal
            link.send(Inquire(port, number))

    def _append(self, number: int, batch: Payload) -> None:
        if self._journal is not None:
            link, port = self._journal
            link.send(Append(port, number, batch))

    def _on_attach(self, link: Link, message: Attach) -> None:
        _, port, journal = message
        self._hub.supersede(link)  # or a slow `Attach` on an older link could take this one's place
        if self._journal is None:
            for number, records in decode(journal).items():
                self._open[number] = False
                store = self._add_scope(number, Store.rebuild(records)).store
                for ledger in store.ledgers():
                    self._open[ledger] = False
                    self._ledgers[ledger][number] = []
        self._journal = link, port
        for number in {*self._open, *self._inquiries}:  # news of any of them may have been lost
            self._inquire(number)
        for number, (payload, _) in self._unstored.items():
            self._append(number, payload)

    def _on_stored(self, link: Link, message: Stored) -> None:
        _, held = self._unstored.pop(message.number, (None, ()))
        for caller, sender, scope, answer in held:
            # The owner says that a scope has closed before it says that the scope's records are stored.
            caller.send(Reply(*sender, *(answer if scope in self._open else _closed())))
        self._hub.writer.settle(alone=not self._unstored)

    def _on_status(self, link: Link, message: Status) -> None:
        _, number, broken = message
        waiting = self._inquiries.pop(number, ())
        if broken is None:
            self._close(number)
            for request in waiting:
                self._unanswered.get(request.link, {}).pop(request.sender, None)
                request.link.send(Reply(*request.sender, *_closed()))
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

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        """A call that cannot be served is answered with that, as its caller would send it again on a new link."""
        if not isinstance(message, StateCall):
            link.close()
            return
        if request := self._unanswered.get(link, {}).pop((message.reply_port, message.id), None):
            request.over = True
        link.send_now(Reply(message.reply_port, message.id, *failed(error, f"{message.name}.{message.method}")))

    handlers = {
        StateCall: _on_call,
        Received: _on_received,
        Withdraw: _on_withdraw,
        Attach: _on_attach,
        Stored: _on_stored,
        Status: _on_status,
    }


def _closed() -> Answer:
    return failed(scope_closed(), "a call to a remote object")
