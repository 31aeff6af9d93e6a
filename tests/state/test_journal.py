import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import asyncdag
from asyncdag._state.journal import FORGOTTEN, Journal
from asyncdag._state.scope_data import ScopeData
from asyncdag._wire.values import decode, encode


@pytest.fixture(scope="module", autouse=True)
def _pickler():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()


def records(*keys):
    return [(FORGOTTEN, key) for key in keys]


def test_a_log_grows_and_a_snapshot_replaces_it():
    journal = Journal()
    journal.append(1, {7: (False, records("a")), 8: (False, records("b"))})
    journal.append(2, {7: (False, records("c")), 8: (True, records("d"))})
    assert journal.scopes == {7: records("a", "c"), 8: records("d")}


def test_a_batch_that_is_sent_again_is_added_once():
    journal = Journal()
    for number in (1, 2, 1, 2, 3):
        journal.append(number, {7: (False, records(number))})
    assert journal.scopes == {7: records(1, 2, 3)}


def test_dropping_a_scope_leaves_the_others_and_can_be_repeated():
    journal = Journal()
    journal.append(1, {7: (False, records("a")), 8: (False, records("b"))})
    journal.drop(7)
    journal.drop(7)
    assert journal.scopes == {8: records("b")}


class Book:
    def __init__(self):
        self.entries = []

    def write(self, key, padding):
        self.entries.append(key)
        return len(self.entries)


class Incarnations(RuleBasedStateMachine):
    """A scope's data, which is called, journalled and killed in any order. Callers repeat calls, answered or not."""

    def __init__(self):
        super().__init__()
        self.journal, self.data = Journal(), ScopeData()
        self.data.create("book", Book, (), {}, False)
        self.told, self.held, self.calls = {}, {}, {}
        self.keys = itertools.count()
        self.commit()

    @rule(ledger=st.integers(1, 3), padding=st.sampled_from([0, 30_000]))
    def call(self, ledger, padding):
        key = next(self.keys)
        self.calls[key] = ledger, encode(((key, bytes(padding)), {}), True)
        self.serve(key)

    @precondition(lambda self: self.calls)
    @rule(choice=st.integers(0, 100))
    def repeat(self, choice):
        self.serve(list(self.calls)[choice % len(self.calls)])

    def serve(self, key):
        ledger, arguments = self.calls[key]
        if key not in self.data.answers.entries:
            answer = self.data.call(self.data.named("book"), "write", arguments)
            self.data.answers.remember(key, ledger, arguments, answer)
        self.held[key] = decode(self.data.answers.entries[key].answer.payload)

    @rule()
    def commit(self):
        self.journal.append(self.journal.last + 1, decode(encode({1: self.data.take_records()}, True)))
        for key, line in self.held.items():
            assert self.told.setdefault(key, line) == line
        self.held = {}

    @rule(ledger=st.integers(1, 3))
    def end_an_execution(self, ledger):
        self.calls = {key: call for key, call in self.calls.items() if call[0] != ledger}
        self.data.answers.close(ledger)

    @rule()
    def die(self):
        self.data, self.held = ScopeData.rebuild(self.journal.scopes[1]), {}

    @invariant()
    def each_answered_call_took_effect_once_and_as_answered(self):
        entries = self.data.named("book").instance.entries
        assert len(set(entries)) == len(entries)
        assert all(entries[line - 1] == key for key, line in self.told.items())


TestIncarnations = Incarnations.TestCase
TestIncarnations.settings = settings(max_examples=60, stateful_step_count=40, derandomize=True, deadline=None)
