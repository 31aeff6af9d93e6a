"""Finding the input that kills an actor, among the executions that were in flight when the actor died.

Those executions are *suspects*, and they run again without spending a retry. After the first death they all run at
once, since most deaths are no execution's fault. A suspect that meets another death next runs in a group a sixth as
large, and so on until it is the only suspect running. From then on, each death costs it a retry. This is adaptive group
testing.

Executions that are not suspects are never held back. Suspects may need each other, as they do at a barrier, so no
suspect may hold up the others for ever. One that has run much longer than it had when the actor died is *cleared*, and
the next suspect starts. A cleared execution becomes a suspect again after a death at which at most one suspect was
running. Otherwise a culprit that was once slow to kill the actor could use up the other executions' retries.

`RetryBudget` puts executions in quarantine, and `Execution.pause` waits for their admission.
"""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections import Counter, OrderedDict

from .._parts import ProcessPart
from .._transport import service

_SPLIT = 6
"""The factor by which a suspect's group shrinks at each further death."""
_DEATHS = 64
"""How many recent deaths a quarantine remembers."""
_AGE_FACTOR, _LEAST_SECONDS = 1.5, 0.5
"""A suspect is cleared after running for `_AGE_FACTOR` times its age at the death, plus `_LEAST_SECONDS`."""
_RESTART_SECONDS = 15.0
"""The extra time before an admitted suspect is cleared if its attempt cannot be sent, as when the actor is
restarting."""


class Suspect:
    """One execution's place in a quarantine, from one death to the next."""

    __slots__ = ("_quarantine", "admitted", "cleared_at", "group_size", "patience", "sent")

    def __init__(self, quarantine: Quarantine, group_size: float, patience: float) -> None:
        self._quarantine = quarantine
        self.group_size = group_size
        """The most suspects that may run at once while this one is running."""
        self.patience = patience
        """For how many seconds the suspect must run without a death to be cleared."""
        self.admitted: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when the execution may make its next attempt."""
        self.sent = False
        self.cleared_at = math.inf

    def note_sent(self) -> None:
        """Start the clock for clearing the suspect, when its first attempt since admission is sent."""
        if self.admitted.done() and not self.sent:
            self.sent, self.cleared_at = True, time.monotonic() + self.patience

    def is_alone(self) -> bool:
        """Return whether this is the only suspect that can have been running."""
        return self._quarantine.group_of(self) == 1

    def leave(self) -> None:
        self._quarantine.leave(self)


class Quarantine:
    """This process's suspects for the deaths of one class of actors. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: OrderedDict[Suspect, None] = OrderedDict()
        self._running: set[Suspect] = set()
        self._sizes: Counter[float] = Counter()
        """How many of the running suspects have each `group_size`."""
        self._peak = 0
        """The most suspects that have run at once, since the last time that none was running."""
        self._present: OrderedDict[frozenset[str], int] = OrderedDict()
        """For each recent death, named by the incarnations that ended: how many suspects were running."""

    def group_of(self, suspect: Suspect) -> float:
        """Return the size of the largest group in which a suspect may have run, or infinity if it is not running."""
        with self._lock:
            return min(suspect.group_size, self._peak) if suspect in self._running else math.inf

    def enter(self, before: Suspect | None, age: float, death: frozenset[str], *, alone: bool) -> Suspect:
        """Make a suspect of an execution that has met a death, and return its place.

        Args:
            before: The execution's place after the previous death, if it has one.
            age: For how many seconds the execution had been in flight when the actor died.
            death: The incarnations that ended. Every execution that met this death passes the same set.
            alone: Whether a running suspect goes straight to a group of one. Each size in between costs a death.
        """
        with self._lock:
            present = self._present.setdefault(death, len(self._running))
            if len(self._present) > _DEATHS:
                self._present.popitem(last=False)
            patience, size = _LEAST_SECONDS + _AGE_FACTOR * age, math.inf
            if before is not None:
                if before in self._running:
                    size = 1 if alone else math.ceil(self.group_of(before) / _SPLIT)
                elif present > 1:
                    # The execution was not a running suspect, and several others were, so it keeps its status.
                    return before
                # This suspect's age may be mostly time spent waiting for the others, so its patience must not grow.
                if present or before in self._running:
                    patience = min(patience, before.patience)
            suspect = Suspect(self, size, patience)
            self._waiting[suspect] = None
            service.tickers().add(self._clear_survivors)
        if before is not None:
            before.leave()
        self._admit()
        return suspect

    def leave(self, suspect: Suspect) -> None:
        with self._lock:
            self._waiting.pop(suspect, None)
            if suspect in self._running:
                self._running.remove(suspect)
                self._sizes -= Counter([suspect.group_size])
                self._peak = self._peak if self._running else 0
        service.resolve(suspect.admitted, None)
        self._admit()

    def _admit(self) -> None:
        """Start waiting suspects, oldest first, for as long as no running suspect's `group_size` is exceeded."""
        with self._lock:
            while self._waiting:
                suspect = next(iter(self._waiting))
                if len(self._running) >= min([suspect.group_size, *self._sizes]):
                    return
                del self._waiting[suspect]
                self._running.add(suspect)
                self._sizes[suspect.group_size] += 1
                self._peak = max(self._peak, len(self._running))
                suspect.cleared_at = time.monotonic() + _RESTART_SECONDS + suspect.patience
                service.resolve(suspect.admitted, None)

    def _clear_survivors(self) -> None:
        """Clear the suspects that have run long enough. The service loop calls this at each tick."""
        with self._lock:
            now = time.monotonic()
            for suspect in [suspect for suspect in self._running if suspect.cleared_at <= now]:
                self.leave(suspect)
            if not self._running:
                service.tickers().discard(self._clear_survivors)


class Quarantines(ProcessPart):
    """This process's quarantines. There is one for each actor class, since a retry may go to another replica."""

    def __init__(self) -> None:
        self._by_class: dict[str, Quarantine] = {}

    def of(self, actor: str) -> Quarantine:
        return self._by_class.get(actor) or self._by_class.setdefault(actor, Quarantine())
