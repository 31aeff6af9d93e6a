"""`RemoteObject`: one of the user's objects in the state actor, and the checks of whether it could be rebuilt."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Hashable
from typing import Any

from .._errors import RecoveryFailed
from .._wire.failures import text_of
from .._wire.payloads import size_of
from .._wire.values import encode
from .contents import ATOMS, overlap
from .determinism import ReplayChecker, ReplayVerdict
from .equality import same
from .journal import CREATED, Fingerprints, JournalRecord
from .variables import WatchedVariable

logger = logging.getLogger("asyncdag")

_PICKLED_PER_SECOND = 100e6
"""A rough speed of pickling, in bytes per second, used to express the time of a failed snapshot as a size."""
_COSTLY_BYTES = 1024 * 1024
"""The size above which a warning is logged, once, if an object's calls cannot be replayed."""


class RemoteObject:
    """A remote object in the state actor, or a tombstone for an object that could not be rebuilt.

    An object with a `flaw` works normally for as long as this incarnation of the state actor lives. In the next
    incarnation the object is `lost`, and its calls raise `RecoveryFailed`.
    """

    def __init__(self, number: int, name: str, instance: Any, watches: dict[Hashable, WatchedVariable]) -> None:
        self.number = number
        self.name = name
        self.instance = instance
        self.flaw = ""
        """Why the object cannot be rebuilt, or an empty string."""
        self.lost = False
        self.size = 0
        """The size in bytes of the object's latest snapshot."""
        self.checker = ReplayChecker(instance, watches)
        self._journalled_watches = 0
        """How many variables were watched at the latest snapshot. If there are more, another snapshot is needed."""
        self._has_warned = False

    def check(self) -> None:
        """Raise `RecoveryFailed` if the object is lost."""
        if self.lost:
            raise RecoveryFailed(
                f"The state actor died, and the remote object {self.name!r} cannot be rebuilt, because {self.flaw}."
            )

    def lose(self, flaw: str) -> None:
        """Discard the instance, and leave a tombstone that gives `flaw` as the reason."""
        self.instance, self.flaw, self.lost, self.checker = None, flaw, True, ReplayChecker(None, {})

    def verdict(self, method: str, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ReplayVerdict:
        """Return whether a call that is about to run could be replayed from the object's records in the journal."""
        verdict = self.checker.plain_verdicts.get(function)
        if verdict and not verdict.doubt and not kwargs and ATOMS.issuperset(map(type, args)):
            return verdict
        try:
            verdict = self.checker.verdict(function, args, kwargs)
        except Exception as error:
            verdict = ReplayVerdict(f"something that cannot be inspected ({text_of(error)})")
        if verdict.doubt and self.size > _COSTLY_BYTES and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Each call of %s.%s copies the whole remote object (%s bytes) to the journal. The call cannot be "
                "replayed instead, as it involves %s. Do that part in the caller, and pass in plain values.",
                *(self.name, method, f"{self.size:,}", verdict.doubt),
            )
        if len(self.checker.watches) != self._journalled_watches:
            return ReplayVerdict("a variable that the journal does not have yet")
        return verdict

    def snapshot(self) -> JournalRecord:
        """Return a `CREATED` record with the object's whole state, or with the flaw that prevents rebuilding it."""
        pickled, began, self.size = None, time.thread_time(), 0
        if not self.lost:
            try:
                self.flaw = self._find_flaw()
                pickled = None if self.flaw else encode(self.instance, True)
                self.size = size_of(pickled)
            except BaseException as error:
                self.flaw = f"it does not pickle ({text_of(error)})"
            if self.flaw:
                # The size decides how soon the scope's next snapshot is taken. Charge for the time that was wasted, so
                # that a slow failure is not repeated too often.
                self.size = int((time.thread_time() - began) * _PICKLED_PER_SECOND)
        fingerprints = [(watch.variable.label, watch.fingerprint) for watch in self.checker.watches.values()]
        self._journalled_watches = len(fingerprints)
        self.size += sum(size_of(fingerprint) for _, fingerprint in fingerprints)
        return CREATED, self.number, self.name, pickled, self.flaw, fingerprints

    def _find_flaw(self) -> str:
        """Return why a pickle of the object would not rebuild it faithfully, or an empty string."""
        if _has_coroutines(type(self.instance)):
            return "it has async def methods"
        contents = self.checker.survey()
        if self.checker.flaw:
            return self.checker.flaw
        for watch in self.checker.watches.values():
            if watch.changed:
                return f"it keeps state outside itself, in {watch.variable.label}"
            if type(watch.value) is object and watch.value in contents.sentinels:
                return f"it holds the sentinel {watch.variable.label}, which a copy would not be identical to"
        return "it holds arrays that share memory, which their copies would not" if overlap(contents.arrays) else ""

    def resume(self, fingerprints: Fingerprints) -> None:
        """Prepare an object that has just been unpickled for the replay of its calls."""
        self.checker.survey()
        self._journalled_watches = len(self.checker.watches)
        self.compare_variables(fingerprints)

    def compare_variables(self, fingerprints: Fingerprints) -> None:
        """Mark the object as lost if a variable that its code names had another value in the previous incarnation."""
        for watch in self.checker.watches.values():
            recorded = [fingerprint for label, fingerprint in fingerprints if label == watch.variable.label]
            if recorded and not any(same(fingerprint, watch.fingerprint) for fingerprint in recorded):
                self.lose(f"it depends on {watch.variable.label}, which has another value now")
                return


def _has_coroutines(cls: type) -> bool:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return any(inspect.iscoroutinefunction(getattr(member, "__func__", member)) for member in members)
