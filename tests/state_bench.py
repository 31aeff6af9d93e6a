"""A scope of remote objects with no loop and no actor."""

import itertools

from asyncdag._state.journal import Journal
from asyncdag._state.request import Request
from asyncdag._state.scope import Scope
from asyncdag._state.scope_data import ScopeData
from asyncdag._wire.contexts import Effect, Retrier
from asyncdag._wire.failures import Failure
from asyncdag._wire.payloads import size_of
from asyncdag._wire.values import decode, encode

WAITING = object()


class Bench:
    """Plays the state actor and its journal, for a scope with one object."""

    def __init__(self, cls, *args):
        self.journal = Journal()
        self.answers = {}
        self.scope = Scope(ScopeData(), self)
        self.number = self.scope.data.create("it", cls, args, {}, False).number
        self._ids = itertools.count()

    def send(self, method, *args, key=None, ledger=1, attempt=0):
        """`attempt` may be a tuple, for nested retriers."""
        retriers = tuple(Retrier("", ledger, one) for one in (attempt if type(attempt) is tuple else (attempt,)))
        effect = None if key is None else Effect(key, "step", retriers)
        request = Request(
            None, 0, next(self._ids), 1, effect, False, (self.number, "it", method, encode((args, {}), True))
        )
        request.ledger = ledger if effect else 0
        self.scope.serve(request)
        return request

    def call(self, method, *args, **options):
        return self.result(self.send(method, *args, **options))

    def result(self, request):
        answer = self.answers.get(request)
        if answer is not None and not answer.succeeded:
            raise Failure.unpack(answer.payload).error()
        return WAITING if answer is None else decode(answer.payload)

    def answer(self, request, answer):
        self.answers[request] = answer

    def tell_waiting(self, request):
        pass

    def commit(self):
        """Give the size of what was written."""
        batch = encode({1: self.scope.data.take_records()}, True)
        self.journal.append(self.journal.last + 1, decode(batch))
        return size_of(batch)

    def restart(self):
        self.commit()
        self.revive()

    def revive(self):
        self.scope = Scope(ScopeData.rebuild(self.journal.scopes[1]), self)

    def journal_bytes(self):
        return size_of(encode(self.journal.scopes, True))
