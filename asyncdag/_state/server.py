"""The state actor's class, and the `StateServer` that handles all of the actor's messages."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from time import perf_counter

from .._api.actor import Actor
from .._snapshot.receivers import ServedCall, ServesCalls
from .._transport.hub import Hub, current_hub
from .._transport.link import Link, Receiver
from .._wire.addresses import STATE_PORT
from .._wire.contexts import Effect, Ending
from .._wire.messages import (
    Attach,
    Introduce,
    Message,
    Received,
    Reply,
    StateCall,
    Status,
    Stored,
    Waiting,
    Withdraw,
)
from .._wire.payloads import own
from .._wire.values import decode
from .answers import Answer
from .commits import Commits
from .registry import Registry, closed_answer
from .request import Request
from .scope import Scope
from .scope_data import failed


class TaskState(Actor, num_cpus=0, max_restarts=-1):
    """The state actor. It has no methods to call: its lifespan installs a `StateServer` on a well-known port."""

    def __init__(self, owner: str) -> None:
        self._owner = owner

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        hub = current_hub()
        hub.ports[STATE_PORT] = StateServer(hub, self._owner)
        yield


class StateServer(Receiver, ServesCalls):
    """Handles the messages from callers, the owner and the processes of retriers, and sends the replies."""

    def __init__(self, hub: Hub, owner: str) -> None:
        self._hub = hub
        self._scopes: dict[int, Scope] = {}
        self._commits = Commits(hub, self._scopes)
        self._registry = Registry(hub, owner, self._scopes, self._commits, self)
        self._unanswered: dict[Link, dict[tuple[int, int], Request]] = {}
        """The requests that callers are waiting for, by link and then by `Request.sender`."""

    def served_calls(self) -> Iterator[ServedCall]:
        for link, requests in self._unanswered.copy().items():
            for request in list(requests.values()):
                state, guard = "running", None if request.task else request.guard
                if guard is not None:
                    state = "waiting at a barrier" if guard.barrier else "waiting for its guard"
                code = request.task or (guard and guard.holds)
                yield ServedCall(request.sender, request.what, state, link.peer, request.waiting_since, code)

    # From callers

    def _on_call(self, link: Link, call: StateCall) -> None:
        if link not in self._unanswered:
            self._hub.supersede(link)
            self._unanswered[link] = {}
            link.on_lost[self] = self._lost
        _, port, id, scope, effect, resent, received, target, name, method, arguments = call
        for old_scope, old_id in received:
            self._forget(old_scope, (port, old_id))
        unpacked = None if effect is None else Effect.unpack(effect)
        request = Request(link, port, id, scope, unpacked, resent, (target, name, method, own(arguments)))
        self._unanswered[link][request.sender] = request
        self._registry.admit(request)

    def _on_received(self, link: Link, message: Received) -> None:
        for scope, id in message.answers:
            self._forget(scope, (message.reply_port, id))

    def _forget(self, scope: int, key: tuple[int, int]) -> None:
        if scope in self._scopes:
            self._scopes[scope].data.answers.forget(key)
            self._commits.defer(scope)

    def _on_withdraw(self, link: Link, message: Withdraw) -> None:
        _, port, id, scope, may_return = message
        if request := self._unanswered.get(link, {}).pop((port, id), None):
            self._abandon(request, link, may_return)
        self._forget(scope, (port, id))
        # No reply will come, so send `Waiting` to give the client back the call's credit.
        link.send(Waiting(port, id))

    def _lost(self, link: Link) -> None:
        for request in self._unanswered.pop(link).values():
            self._abandon(request, link, may_return=True)

    def _abandon(self, request: Request, link: Link, may_return: bool) -> None:
        """Withdraw a request that its caller on `link` has stopped waiting for.

        `may_return` says that the caller may repeat the call, after a reconnection or in a retry. A running `async def`
        call then continues, so that the repeat can get its answer.
        """
        if request.over or request.link is not link or (may_return and request.task is not None):
            return
        if scope := self._scopes.get(request.scope):
            scope.withdraw(request)
        request.over = True

    # To callers

    def tell_waiting(self, request: Request) -> None:
        request.waiting_since = perf_counter()
        self._commits.touch(request.scope)
        request.link.send(Waiting(*request.sender))

    def answer(self, request: Request, answer: Answer) -> None:
        self._unanswered.get(request.link, {}).pop(request.sender, None)
        self._commits.hold(request, answer)

    def reply_now(self, request: Request, answer: Answer) -> None:
        request.over = True
        self._unanswered.get(request.link, {}).pop(request.sender, None)
        request.link.send_now(Reply(*request.sender, *answer))

    def waits_for(self, request: Request) -> bool:
        return self._unanswered.get(request.link, {}).get(request.sender) is request

    def substitute(self, request: Request, replacement: Request) -> None:
        self._unanswered[request.link][request.sender] = replacement

    # From the processes that own scopes and ledgers

    def _on_attach(self, link: Link, message: Attach) -> None:
        _, port, journal = message
        # Close the owner's older links, or a delayed `Attach` on one of them could replace this link.
        self._hub.supersede(link)
        if not self._commits.is_attached:
            self._registry.rebuild(decode(journal))
        self._commits.attach(link, port)
        self._registry.catch_up()
        self._commits.resend()

    def _on_stored(self, link: Link, message: Stored) -> None:
        for caller, sender, scope, answer in self._commits.release(message.number):
            # If a scope closed before its records were stored, the owner has sent that status ahead of `Stored`.
            caller.send(Reply(*sender, *(answer if scope in self._registry.open else closed_answer())))
        self._hub.writer.settle(alone=not self._commits.unstored)

    def _on_status(self, link: Link, message: Status) -> None:
        self._registry.update(message.name, message.broken, Ending(*message.ending))

    def _on_introduce(self, link: Link, message: Introduce) -> None:
        self._registry.introduce(link, message)

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        """Handle an exception from a message handler.

        A call is answered with the error. Closing the link, as for any other message, would only make the caller send
        the same call again on a new link.
        """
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
        Introduce: _on_introduce,
    }
