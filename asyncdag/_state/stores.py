"""One scope's objects and remembered answers, and the records of each change to them. No I/O."""

from __future__ import annotations

import inspect
import secrets
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._codec.failures import Failure, text_of, unreadable, unsendable
from .._codec.payloads import Payload, size_of
from .._codec.values import decode, encode
from .._errors import RecoveryFailed
from .equality import equal, same
from .journal import ANSWERED, CALLED, CREATED, DESTROYED, FORGOTTEN, JournalRecord

_RECORD_BYTES = 100
_LEAST_LOG_BYTES = 64 * 1024
_PICKLED_PER_SECOND = 100e6


class Answer(NamedTuple):
    succeeded: bool
    payload: Payload


class Remote:
    """A remote object, or what is left of one that could not be rebuilt."""

    def __init__(self, number: int, name: str, instance: Any) -> None:
        self.number = number
        self.name = name
        self.instance = instance
        self.flaw = ""
        """Why it cannot be rebuilt."""
        self.lost = False
        self.size = 0

    def check(self) -> None:
        if self.lost:
            raise RecoveryFailed(
                f"The state actor died, and the remote object {self.name!r} cannot be rebuilt, because {self.flaw}."
            )

    def lose(self, flaw: str) -> None:
        self.instance, self.flaw, self.lost = None, flaw, True

    def snapshot(self) -> JournalRecord:
        pickled, began, self.size = None, time.thread_time(), 0
        if not self.lost:
            try:
                self.flaw = "it has async def methods" if _has_coroutines(type(self.instance)) else ""
                pickled = None if self.flaw else encode(self.instance, True)
                self.size = size_of(pickled)
            except BaseException as error:
                self.flaw = f"it does not pickle ({text_of(error)})"
                # The size sets how often it is tried again, so that has to follow the work that was wasted.
                self.size = int((time.thread_time() - began) * _PICKLED_PER_SECOND)
        return CREATED, self.number, self.name, pickled, self.flaw


def _has_coroutines(cls: type) -> bool:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return any(inspect.iscoroutinefunction(getattr(member, "__func__", member)) for member in members)


def succeeded(result: object, what: str) -> Answer:
    try:
        return Answer(True, encode(result, True))
    except BaseException as error:
        return failed(unsendable(f"The result of {what}", error), what)


def failed(error: BaseException, what: str) -> Answer:
    return Answer(False, Failure.raised(error, f"the state actor, by {what}").pack())


def read_arguments(arguments: Payload, what: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        args, kwargs = decode(arguments)
    except Exception as error:
        raise unreadable(f"An argument of {what}", error) from error
    return args, kwargs


class Store:
    def __init__(self) -> None:
        self.objects: dict[int, Remote] = {}
        self.names: dict[str, Remote] = {}
        self._answers: dict[Hashable, tuple[int, Payload, Answer]] = {}
        self._ledgers: dict[int, list[Hashable]] = defaultdict(list)
        self._records: list[JournalRecord] = []
        self._log_bytes = self._snapshot_bytes = 0

    # Objects

    def named(self, name: str) -> Remote:
        if name not in self.names:
            raise KeyError(f"This scope has no remote object named {name!r}. Create it, or pass exist_ok=True.")
        return self.names[name]

    def numbered(self, number: int, name: str) -> Remote:
        if number not in self.objects:
            raise destroyed(name)
        self.objects[number].check()
        return self.objects[number]

    def create(self, name: str, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exist_ok: bool) -> Remote:
        if name in self.names:
            if not exist_ok:
                raise ValueError(
                    f"This scope already has a remote object named {name!r}. Pass exist_ok=True to share it."
                )
            return self.names[name]
        remote = Remote(secrets.randbits(62) + 1, name, cls(*args, **kwargs))
        self.objects[remote.number] = self.names[name] = remote
        self._log(remote.snapshot(), remote.size)
        return remote

    def destroy(self, remote: Remote) -> None:
        del self.objects[remote.number], self.names[remote.name]
        self._snapshot_bytes -= remote.size
        self._log((DESTROYED, remote.number), remote.size)

    def call(self, remote: Remote, method: str, arguments: Payload) -> Answer:
        """Run a `def` method. One that raises is recorded too, since it may have changed the object first."""
        what = f"{remote.name}.{method}"
        try:
            args, kwargs = read_arguments(arguments, what)
            answer = succeeded(getattr(remote.instance, method)(*args, **kwargs), what)
        except BaseException as error:
            answer = failed(error, what)
        if not remote.flaw:
            self._log((CALLED, remote.number, method, arguments, *answer), size_of(arguments) + size_of(answer.payload))
        return answer

    # Answers

    def remember(self, key: Hashable, ledger: int, arguments: Payload, answer: Answer) -> None:
        self._answers[key] = ledger, arguments, answer
        if ledger:
            self._ledgers[ledger].append(key)
        self._log((ANSWERED, key, ledger, arguments, *answer), size_of(arguments) + size_of(answer.payload))

    def recall(self, key: Hashable, arguments: Payload, what: str) -> Answer | None:
        if key not in self._answers:
            return None
        _, before, answer = self._answers[key]
        return answer if same(before, arguments) else failed(differs(what), what)

    def forget(self, key: Hashable) -> None:
        if (entry := self._answers.pop(key, None)) is not None:
            size = size_of(entry[1]) + size_of(entry[2].payload)
            self._log((FORGOTTEN, key), size)

    def close_ledger(self, ledger: int) -> None:
        for key in self._ledgers.pop(ledger, ()):
            self.forget(key)

    def ledgers(self) -> list[int]:
        return list(self._ledgers)

    # The journal

    def _log(self, record: JournalRecord, size: int) -> None:
        self._records.append(record)
        self._log_bytes += _RECORD_BYTES + size

    def take_records(self) -> tuple[bool, list[JournalRecord]]:
        """Return the changes since last time, or a snapshot once the log has outgrown the last one."""
        records, self._records = self._records, []
        if self._log_bytes <= max(self._snapshot_bytes, _LEAST_LOG_BYTES):
            return False, records
        records = [remote.snapshot() for remote in self.objects.values()]
        size = sum(remote.size for remote in self.objects.values())
        for key, (ledger, arguments, answer) in self._answers.items():
            records.append((ANSWERED, key, ledger, arguments, *answer))
            size += size_of(arguments) + size_of(answer.payload)
        self._log_bytes, self._snapshot_bytes = 0, size + _RECORD_BYTES * len(records)
        return True, records

    @classmethod
    def rebuild(cls, records: list[JournalRecord]) -> Store:
        store = cls()
        for record in records:
            if record[0] == CREATED:
                store._revive(*record[1:])
            elif record[0] == DESTROYED:
                store.destroy(store.objects[record[1]])
            elif record[0] == CALLED:
                store._replay(store.objects[record[1]], record[2], record[3], Answer(*record[4:]))
            elif record[0] == ANSWERED:
                store.remember(record[1], record[2], record[3], Answer(*record[4:]))
            else:
                store.forget(record[1])
        store._records.clear()
        return store

    def _revive(self, number: int, name: str, pickled: Payload, flaw: str) -> None:
        remote = self.objects[number] = self.names[name] = Remote(number, name, None)
        self._log_bytes += size_of(pickled)
        try:
            remote.instance = None if flaw else decode(pickled)
        except BaseException as error:
            flaw = f"it does not unpickle ({text_of(error)})"
        if flaw:
            remote.lose(flaw)

    def _replay(self, remote: Remote, method: str, arguments: Payload, recorded: Answer) -> None:
        if not remote.lost and not _same_answer(self.call(remote, method, arguments), recorded):
            remote.lose(f"{method} gave another answer when it was replayed")


def destroyed(name: str) -> KeyError:
    return KeyError(f"The remote object {name!r} has been destroyed.")


def differs(what: str) -> RecoveryFailed:
    return RecoveryFailed(f"A retried node called {what} with other arguments than its earlier attempt did.")


def _same_answer(first: Answer, second: Answer) -> bool:
    if first.succeeded or second.succeeded:
        return first.succeeded == second.succeeded and same(first.payload, second.payload)
    one, other = Failure.unpack(first.payload).error(), Failure.unpack(second.payload).error()
    return type(one) is type(other) and equal(one.args, other.args)
