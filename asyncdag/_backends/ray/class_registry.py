"""`ClassRegistry`, a process's records of the by-value classes that it has sent or received.

A sender caches each class's `Definition` here until the class changes or falls out of use. A receiver finds a class
here by the definition's token, and so decodes each definition only once.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from dataclasses import dataclass
from time import monotonic

from ..._parts import ProcessPart
from ..._wire.payloads import Payload
from .class_watch import ClassWatch
from .fingerprints import fingerprint
from .importable import goes_by_value
from .revisions import Amendments, Revisions

_IDLE_SECONDS = 2.0
"""A sender drops a cached definition that it has not sent for this long."""
_TOKENS_PER_CLASS = 256
"""How many tokens a process remembers for one class. Each version of the class has its own token."""
_KEPT_CLASSES, _KEPT_BYTES = 256, 16 * 1024**2
"""Limits on the received classes that a process keeps alive: their number, and the total size of their pickles."""


@dataclass(slots=True)
class Definition:
    """A class's cached pickle, which is sent again for as long as the class does not change."""

    token: bytes
    """A digest of `payload`, by which receivers recognise the definition."""
    payload: Payload
    watches: list[ClassWatch]
    """One watch for each class in the pickle. The first is for the defined class itself."""
    used_at: float
    amendments: Amendments
    """The numeric class attributes that have changed since `payload` was made. They are sent beside it."""

    def is_current(self) -> bool:
        return all(map(ClassWatch.is_unchanged, self.watches))


class ClassRegistry(ProcessPart):
    """This process's records of the by-value classes that it has sent or received."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.definitions: dict[type, Definition] = {}
        """The cached definitions of the classes that were sent recently."""
        self.by_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
        """The class for each token that this process has sent or decoded. Such a definition need not be decoded."""
        self._tokens: weakref.WeakKeyDictionary[type, deque[bytes]] = weakref.WeakKeyDictionary()
        self._kept: dict[type, int] = {}
        """The most recently received classes, oldest first, each with the size of its pickle."""
        self.revisions = Revisions(goes_by_value, fingerprint)

    def remember(self, token: bytes, cls: type) -> None:
        """Record that `token` stands for `cls`, and forget the class's oldest token if it has too many."""
        with self.lock:
            if token not in self.by_token:
                self.by_token[token] = cls
                tokens = self._tokens.setdefault(cls, deque())
                tokens.append(token)
                if len(tokens) > _TOKENS_PER_CLASS:
                    self.by_token.pop(tokens.popleft(), None)

    def keep(self, cls: type, size: int) -> None:
        """Keep a received class alive, so that its state does not depend on when the garbage collector runs."""
        self._kept.pop(cls, None)
        if size <= _KEPT_BYTES:
            self._kept[cls] = size
        while len(self._kept) > _KEPT_CLASSES or sum(self._kept.values()) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]

    def amend(self, cls: type, definition: Definition) -> bool:
        """Try to bring a definition up to date without pickling the class again, and return whether that worked.

        It works if the only changes are to class attributes that hold numbers, such as a counter of instances.
        """
        with self.lock:
            watch = definition.watches[0]
            numbers = watch.replaced_numbers() if self.revisions.is_own(cls) else {}
            for name, number in numbers.items():
                # Update the watch last: another thread may send the amendments as soon as the watch sees no change.
                changed_at = self.revisions.note(cls, name, number)
                definition.amendments = {**definition.amendments, name: (changed_at, number)}
                watch.accept(name, number)
        return bool(numbers) and definition.is_current()

    def forget_idle(self) -> None:
        """Drop the definitions that have not been sent lately.

        A definition's watches keep the class alive, along with everything that the class refers to.
        """
        since = monotonic() - _IDLE_SECONDS
        for cls, definition in self.definitions.copy().items():
            if definition.used_at < since:
                self.definitions.pop(cls, None)
