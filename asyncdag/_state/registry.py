"""Tracks which scopes and ledgers are open, and admits requests to their scopes.

Only the process that opened a scope, or that runs a retrier, knows whether it is still open. So on the first use of a
scope or a ledger, the state actor sends that process an `Inquire`. The process answers with a `Status`, and sends
another whenever the status changes. A request waits in the registry until the statuses of its scope and of all its
retriers are known.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from .._errors import Error
from .._transport.hub import Hub
from .._transport.link import Link
from .._wire.addresses import LoopAddress
from .._wire.contexts import Effect, Ending, Retrier
from .._wire.messages import Introduce
from .answers import Answer
from .commits import Commits
from .journal import JournalRecord, Ledger
from .ledgers import cannot_tell, choose_ledger
from .request import Replies, Request, scope_closed
from .retriers import RetrierLinks
from .scope import Scope
from .scope_data import ScopeData, failed


class WaitingCallers(Replies, Protocol):
    """What the registry needs from the `StateServer`, which tracks the callers that are waiting for replies."""

    def reply_now(self, request: Request, answer: Answer) -> None:
        """Answer a request that has changed nothing, without waiting for the journal."""

    def waits_for(self, request: Request) -> bool:
        """Return whether the request's caller still wants the answer."""

    def substitute(self, request: Request, replacement: Request) -> None:
        """Make the caller of `request` wait for the answer to `replacement` instead."""


class Registry:
    """The state actor's view of which scopes and ledgers are open.

    A process numbers its scopes and its executions from one counter, so the tables here hold both kinds of name.
    """

    def __init__(
        self, hub: Hub, owner: str, scopes: dict[int, Scope], commits: Commits, callers: WaitingCallers
    ) -> None:
        """`scopes` is shared with the server and `commits`, but only the registry adds or removes its entries."""
        self.open: dict[Ledger, bool] = {}
        """The scopes and ledgers that are taken to be open, each with whether its barriers are broken."""
        self._owner = owner
        self._scopes = scopes
        self._commits = commits
        self._callers = callers
        self._retriers = RetrierLinks(hub, owner, self)
        self._introductions: list[tuple[Link, Introduce]] = []
        """The `Introduce` messages that arrived before the journal was attached."""
        self._inquiries: dict[Ledger, list[Request]] = {}
        """For each scope or ledger whose status has been asked for: the requests that are waiting for the answer."""
        self._ledgers: dict[Ledger, set[int]] = {}
        """For each open ledger: the scopes in which it has been used."""

    # Requests

    def admit(self, request: Request) -> None:
        """Pass a request to its scope, or queue the request until the statuses that it depends on are known."""
        if request.over:
            return
        unknown: list[Ledger] = [] if request.scope in self.open else [request.scope]
        for retrier in request.effect.retriers if request.effect else ():
            if (ledger := self._ledger_of(retrier)) not in self.open and ledger not in request.endings:
                unknown.append(ledger)
                if retrier.owner != self._owner:
                    self._retriers.seek(retrier)
        if unknown:
            for name in unknown:
                if name not in self._inquiries:
                    self._inquiries[name] = []
                    self._inquire(name)
            self._inquiries[unknown[0]].append(request)
            return
        scope = self._scopes.get(request.scope) or self._add_scope(request.scope, ScopeData())
        if request.effect is not None and not self._enter_in_ledger(request, request.effect, scope):
            return
        replacement = scope.serve(request)
        if replacement is not request:
            self._callers.substitute(request, replacement)

    def _ledger_of(self, retrier: Retrier) -> Ledger:
        return retrier.execution if retrier.owner == self._owner else (retrier.owner, retrier.execution)

    def _enter_in_ledger(self, request: Request, effect: Effect, scope: Scope) -> bool:
        """Set the request's ledger and return `True`, or else reply with an error and return `False`."""
        answers, endings = scope.data.answers, request.endings
        attempts = [(self._ledger_of(retrier), retrier.attempt) for retrier in effect.retriers]
        try:
            ledger = choose_ledger(answers, request.key, attempts, endings, resent=request.resent, what=request.what)
        except Error as error:
            self._callers.reply_now(request, failed(error, request.what))
            return False
        request.ledger = ledger
        for ledger, _ in attempts:
            if ledger in endings:
                # Pinning may have just recreated the ledger of an ended retrier that lies between two open ones.
                answers.close(ledger)
            else:
                self._ledgers.setdefault(ledger, set()).add(request.scope)
        return True

    def _add_scope(self, number: int, data: ScopeData) -> Scope:
        scope = self._scopes[number] = Scope(data, self._callers)
        scope.broken = self.open[number]
        return scope

    # Statuses

    def rebuild(self, journal: dict[int, list[JournalRecord]]) -> None:
        """Rebuild every scope from the journal. Scopes and ledgers count as open until `catch_up` learns otherwise."""
        for number, records in journal.items():
            self.open[number] = False
            data = self._add_scope(number, ScopeData.rebuild(records)).data
            for ledger in data.answers.ledgers:
                self.open[ledger] = False
                self._ledgers.setdefault(ledger, set()).add(number)

    def catch_up(self) -> None:
        """Ask for every status again, since updates may have been lost while there was no link to the journal."""
        for name in {*self.open, *self._inquiries}:
            self._inquire(name)
        while self._introductions:
            self.introduce(*self._introductions.pop(0))

    def _inquire(self, name: Ledger) -> None:
        if isinstance(name, tuple):
            self._retriers.inquire(*name)
        else:
            self._commits.inquire(name)

    def update(self, name: Ledger, broken: bool | None, ending: Ending) -> None:
        """Apply a new status of a scope or a ledger, and resume the requests that were waiting for it.

        `broken` is `None` if the scope or ledger has closed.
        """
        waiting = self._inquiries.pop(name, ())
        if broken is None:
            self._close(name, ending)
        else:
            self.open[name] = broken
            if broken and isinstance(name, int) and name in self._scopes:
                self._scopes[name].break_barriers()
        for request in waiting:
            if broken is None and name == request.scope:
                self._callers.reply_now(request, closed_answer())
                continue
            if broken is None:
                request.endings[name] = ending
            self.admit(request)

    def _close(self, name: Ledger, ending: Ending, *, lapsed: bool = False) -> None:
        self.open.pop(name, None)
        if isinstance(name, int) and (closed := self._scopes.pop(name, None)):
            closed.close()
        for number in self._ledgers.pop(name, ()):
            if scope := self._scopes.get(number):
                self._commits.touch(number)
                for ledger in scope.data.answers.close(name, lapsed=lapsed):
                    for request in scope.ledger_dropped(ledger):
                        self._on_ledger_dropped(request, scope, {name: ending})

    def _on_ledger_dropped(self, request: Request, scope: Scope, endings: dict[Ledger, Ending]) -> None:
        """Handle an unfinished call whose ledger has been dropped.

        The call is withdrawn if its caller has gone. Otherwise a running call continues, and a call that was waiting
        for its guard is admitted again, to choose another ledger.
        """
        if not self._callers.waits_for(request):
            scope.withdraw(request)
        elif request.task is None:
            call = request.object, request.name, request.method, request.arguments
            anew = Request(request.link, *request.sender, request.scope, request.effect, False, call)
            anew.endings = request.endings | endings
            self._callers.substitute(request, anew)
            self.admit(anew)

    # Other processes' ledgers

    def introduce(self, link: Link, message: Introduce) -> None:
        """Accept a link from another process that runs retriers."""
        # Wait for the journal: a ledger must not count as open before its answers have been rebuilt.
        if not self._commits.is_attached:
            self._introductions.append((link, message))
        elif link.open:
            self._retriers.introduce(link, message)

    def ask_again(self, process: str) -> None:
        for name in _of_process(process, self.open):
            self._inquire(name)
        waiting = [request for name in _of_process(process, self._inquiries) for request in self._inquiries.pop(name)]
        for request in waiting:
            self.admit(request)

    def give_up(self, process: str, via: LoopAddress) -> None:
        if any(message.process == process for _, message in self._introductions):
            return
        for request in [request for waiting in self._inquiries.values() for request in waiting if not request.over]:
            if request.effect and any((one.owner, one.via) == (process, via) for one in request.effect.retriers):
                error = cannot_tell(request.what, "the process that retries it is out of reach")
                self._callers.reply_now(request, failed(error, request.what))
        for name in _of_process(process, self._inquiries):
            if all(request.over for request in self._inquiries[name]):
                del self._inquiries[name]

    def lapse(self, process: str) -> None:
        for name in _of_process(process, self.open):
            self._close(name, Ending(None), lapsed=True)
        self.ask_again(process)


def _of_process(process: str, names: Iterable[Ledger]) -> list[Ledger]:
    foreign = [name for name in names if isinstance(name, tuple)]
    return [(owner, execution) for owner, execution in foreign if owner == process]


def closed_answer() -> Answer:
    return failed(scope_closed(), "a call to a remote object")
