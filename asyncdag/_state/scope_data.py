"""`ScopeData`: one scope's objects and remembered answers, with a journal record of each change. No I/O.

A call that is sure to do the same again (see `determinism`) is recorded as a call, to be replayed. Any other call makes
its object *stale*, and the next commit records the object's whole state.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any, TypeAlias

from .._wire.failures import Failure, text_of, unreadable, unsendable
from .._wire.payloads import Payload, size_of
from .._wire.values import decode, encode
from . import journal
from .answers import Answer, CallOrigin, ScopeAnswers
from .equality import same
from .guards import Guard, guard_of
from .journal import Fingerprints, JournalRecord
from .remote_object import RemoteObject
from .variables import WatchedVariable

_RECORD_BYTES = 100
"""The estimated size of a record, apart from the values that it holds."""
_LEAST_LOG_BYTES = 64 * 1024
"""A log of up to this size is never compacted into a snapshot."""
# Faster than a named tuple's own `__new__`, which is written in Python.
_new_tuple = tuple.__new__

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def succeeded(result: object, what: str) -> Answer:
    """Return the answer for a result. If the result cannot be encoded, the answer is a failure."""
    try:
        return _new_tuple(Answer, (True, encode(result, True)))
    except BaseException as error:
        return failed(unsendable(f"The result of {what}", error), what)


def failed(error: BaseException, what: str) -> Answer:
    return Answer(False, Failure.raised(error, f"the state actor, by {what}").pack())


def read_arguments(arguments: Payload, what: str) -> Arguments:
    try:
        args, kwargs = decode(arguments)
    except Exception as error:
        raise unreadable(f"An argument of {what}", error) from error
    return args, kwargs


class ScopeData:
    """The part of a scope that survives the state actor. `take_records` saves it, and `rebuild` restores it."""

    def __init__(self) -> None:
        self.objects: dict[int, RemoteObject] = {}
        self.names: dict[str, RemoteObject] = {}
        self.answers = ScopeAnswers(self._log)
        self._records: list[JournalRecord] = []
        """The records that have been made since the latest commit."""
        self._log_bytes = self._snapshot_bytes = 0
        """The estimated sizes of the log since the latest snapshot, and of that snapshot."""
        self._stale: dict[int, RemoteObject] = {}
        """The objects whose current state cannot be reached by replaying their records."""
        self._watches: dict[Hashable, WatchedVariable] = {}

    # Objects

    def named(self, name: str) -> RemoteObject:
        if name not in self.names:
            raise KeyError(f"This scope has no remote object named {name!r}. Create it, or pass exist_ok=True.")
        return self.names[name]

    def numbered(self, number: int, name: str) -> RemoteObject:
        """Return the object that a proxy refers to, or raise if it has been destroyed or lost."""
        if number not in self.objects:
            raise destroyed(name)
        self.objects[number].check()
        return self.objects[number]

    def create(
        self, name: str, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exist_ok: bool
    ) -> RemoteObject:
        if name in self.names:
            if not exist_ok:
                raise ValueError(
                    f"This scope already has a remote object named {name!r}. Pass exist_ok=True to share it."
                )
            return self.names[name]
        remote = RemoteObject(secrets.randbits(62) + 1, name, cls(*args, **kwargs), self._watches)
        self.objects[remote.number] = self.names[name] = remote
        self._log(remote.snapshot(), remote.size)
        return remote

    def destroy(self, remote: RemoteObject) -> None:
        del self.objects[remote.number], self.names[remote.name]
        self._stale.pop(remote.number, None)
        self._snapshot_bytes -= remote.size
        self._log((journal.DESTROYED, remote.number), remote.size)

    def call(self, remote: RemoteObject, method: str, arguments: Payload) -> Answer:
        """Run a `def` method and record the call, even if it raises, since it may have changed the object first."""
        what, is_replayable = f"{remote.name}.{method}", False
        try:
            args, kwargs = read_arguments(arguments, what)
            bound = getattr(remote.instance, method)
            if not remote.flaw and remote.number not in self._stale:
                is_own = type(bound) is MethodType and bound.__self__ is remote.instance
                is_replayable = not remote.verdict(method, bound.__func__ if is_own else None, args, kwargs).doubt
            answer = succeeded(bound(*args, **kwargs), what)
        except BaseException as error:
            answer = failed(error, what)
        if is_replayable:
            self._log(
                (journal.CALLED, remote.number, method, arguments, *answer),
                size_of(arguments) + size_of(answer.payload),
            )
        elif not remote.flaw:
            self._stale[remote.number] = remote
        return answer

    def test(self, remote: RemoteObject, method: str, guard: Guard, arguments: Payload, values: Arguments) -> bool:
        """Return whether a method's guard is true. Record the test like a call, unless it is sure to change nothing."""
        holds, (args, kwargs) = guard.holds, values
        if holds is not remote.checker.read_only_guard and not remote.flaw and remote.number not in self._stale:
            verdict = remote.verdict(method, holds if type(holds) is FunctionType else None, args, kwargs)
            if verdict.doubt:
                self._stale[remote.number] = remote
            elif verdict.is_read_only:
                remote.checker.read_only_guard = holds
            else:
                self._log((journal.TESTED, remote.number, method, arguments), size_of(arguments))
                # The guard may modify its arguments. Give it fresh copies, as a replay would.
                args, kwargs = read_arguments(arguments, method)
        return bool(holds(remote.instance, *args, **kwargs))

    # The journal

    def _log(self, record: JournalRecord, size: int) -> None:
        self._records.append(record)
        self._log_bytes += _RECORD_BYTES + size

    def take_records(self) -> tuple[bool, list[JournalRecord]]:
        """Return whether the records for the next commit are a snapshot, and those records.

        They are normally the changes since the previous commit. Once the log is larger than the latest snapshot, they
        are a new snapshot, so the journal's size follows the live state and not the number of calls.
        """
        records, self._records = self._records, []
        for key, watch in self._watches.items():
            if watch.notice_change():
                self._stale.update((n, remote) for n, remote in self.objects.items() if key in remote.checker.watches)
        states = {}
        if self._stale:
            states = {number: remote.snapshot() for number, remote in self._stale.items()}
            self._log_bytes += sum(_RECORD_BYTES + remote.size for remote in self._stale.values())
            self._stale.clear()
            records += states.values()
        if self._log_bytes <= max(self._snapshot_bytes, _LEAST_LOG_BYTES):
            return False, records
        records = [states.get(number) or remote.snapshot() for number, remote in self.objects.items()]
        # Stop watching the variables that only destroyed objects named.
        self._watches.clear()
        for remote in self.objects.values():
            self._watches.update(remote.checker.watches)
        size = sum(remote.size for remote in self.objects.values())
        for record, record_size in self.answers.snapshot():
            records.append(record)
            size += record_size
        self._log_bytes, self._snapshot_bytes = 0, size + _RECORD_BYTES * len(records)
        return True, records

    @classmethod
    def rebuild(cls, records: list[JournalRecord]) -> ScopeData:
        """Restore a scope from its records. An object that cannot be rebuilt is marked as lost."""
        data = cls()
        last_states: dict[int, int] = {}
        last_fingerprints: dict[int, Fingerprints] = {}
        record: tuple[Any, ...]
        for at, record in enumerate(records):
            match record:
                case (journal.CREATED, number, _, _, _, fingerprints):
                    last_states[number], last_fingerprints[number] = at, fingerprints
        for at, record in enumerate(records):
            data._apply(record, at, last_states)
        # Compare the variables again: the classes of the replayed calls' arguments may have added some to watch.
        for number, remote in data.objects.items():
            remote.compare_variables(last_fingerprints[number])
        data._records.clear()
        return data

    def _apply(self, record: tuple[Any, ...], at: int, last_states: dict[int, int]) -> None:
        """Apply the record at index `at`. `last_states` has the index of each object's last `CREATED` record."""
        match record:
            case (journal.ANSWERED, key, ledger, arguments, answer, origin):
                self.answers.remember(
                    key, ledger, arguments, answer and Answer(*answer), origin and CallOrigin(*origin)
                )
            case (journal.FORGOTTEN, key):
                self.answers.forget(key)
            case (journal.PINNED, outer, inner):
                self.answers.pin(outer, inner)
            case (journal.DROPPED, ledger, lapsed):
                self.answers.drop(ledger, lapsed)
            case (_, number, *_) if at < last_states[number]:
                pass  # A later record has the object's whole state.
            case (journal.CREATED, number, name, pickled, flaw, fingerprints):
                self._revive(number, name, pickled, flaw, fingerprints)
            case (journal.DESTROYED, number):
                self.destroy(self.objects[number])
            case (journal.CALLED, number, method, arguments, has_succeeded, result):
                self._replay(self.objects[number], method, arguments, Answer(has_succeeded, result))
            case (journal.TESTED, number, method, arguments):
                self._replay_test(self.objects[number], method, arguments)
            case _:
                raise AssertionError(f"The journal's record {at} has no known form.")

    def _revive(self, number: int, name: str, pickled: Payload, flaw: str, fingerprints: Fingerprints) -> None:
        """Unpickle the object in a `CREATED` record, or leave a tombstone if that is not possible."""
        remote = RemoteObject(number, name, None, self._watches)
        self._log_bytes += size_of(pickled)
        if not flaw:
            try:
                remote = RemoteObject(number, name, decode(pickled), self._watches)
                remote.resume(fingerprints)
            except BaseException as error:
                flaw = f"it does not unpickle ({text_of(error)})"
        if flaw:
            remote.lose(flaw)
        self.objects[number] = self.names[name] = remote

    def _replay(self, remote: RemoteObject, method: str, arguments: Payload, recorded: Answer) -> None:
        """Run a recorded call again, and mark the object as lost if the answer differs."""
        if not remote.lost and not _same_answer(self.call(remote, method, arguments), recorded):
            remote.lose(f"{method} gave another answer when it was replayed")

    def _replay_test(self, remote: RemoteObject, method: str, arguments: Payload) -> None:
        # If the guard raises, it also raised in the original test, and its caller was told then.
        with contextlib.suppress(BaseException):
            if not remote.lost and (guard := guard_of(getattr(remote.instance, method))):
                self.test(remote, method, guard, arguments, read_arguments(arguments, method))


def destroyed(name: str) -> KeyError:
    return KeyError(f"The remote object {name!r} has been destroyed.")


def _same_answer(first: Answer, second: Answer) -> bool:
    """Return whether two answers match. Exceptions are compared by type and arguments, and not by traceback."""
    if first.succeeded or second.succeeded:
        return first.succeeded == second.succeeded and same(first.payload, second.payload)
    one, other = Failure.unpack(first.payload).error(), Failure.unpack(second.payload).error()
    return type(one) is type(other) and same(encode(one.args, True), encode(other.args, True))
