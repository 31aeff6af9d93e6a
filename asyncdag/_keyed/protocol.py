"""What callers and hosts tell each other. This module does no I/O."""

from __future__ import annotations

import hashlib
import inspect
import reprlib
from typing import Any, NamedTuple, TypeAlias

from .._plan.keys import canonical_bytes
from .._plan.specs import ActorSpec, MethodSpec
from .._wire.contexts import KeyHolder

NAMESPACE = "asyncdag.keyed"
"""The namespace of the hosts' names, which is the same whatever namespace a process has chosen."""
DELETE = "_delete"
"""The name under which `KeyedActors.delete` is sent, as if it were a method."""
END_OF_STREAM = "_end_of_stream"
"""The method by which a reader that has had every item of a stream, but not its end, asks whether it took effect."""

_MAX_KEY_BYTES = 1000
_MASK = 2**64 - 1
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


class Terms(NamedTuple):
    """What a host must know of a call that other code may repeat: a retried node, a durable run or a keyed call."""

    digest: str
    """The digest of the key, the method and the arguments."""
    keeps_any_outcome: bool
    """Whether the answer is stored even if the state stays as it was. A run's history does that for its own steps."""
    retry: int
    """For a node: how often its own graph has retried. Such a retry runs a call that has raised again."""
    place: str
    """If the call's id depends on its arguments, and its place among its caller's calls is fixed: an id for that."""
    is_leftover: bool
    """Whether a task has made the call after the keyed call that started that task had stored its answer."""


Request: TypeAlias = tuple[Any, bytes, tuple[Any, ...], dict[str, Any], Terms | None, bool, tuple[KeyHolder, ...]]
"""The one argument of a call to a host, which is the same at every send.

It has the key, the key's form, `args`, `kwargs`, the `Terms` if other code may repeat the call, whether that code may
be doing so now, and the calls of keyed actors that made it. The call's id and its retriers are in its `Ancestry`.
"""


class Identity(NamedTuple):
    """Identifies some keyed actors throughout a cluster."""

    name: str
    """Their name in the store."""
    store: str
    """Tells their store from any other."""
    spec: ActorSpec

    def host_name(self, number: int) -> str:
        return f"{self.name} host {number} of store {self.store}"

    def describe(self, key: object) -> str:
        return f"{self.name}[{show(key)}]"


class Layout(NamedTuple):
    """How the keys are shared among hosts. Of two layouts, the later one compares greater."""

    generation: int
    hosts: int

    def host_of(self, form: bytes) -> int:
        """Return the number of a key's host, by jump consistent hashing, so that a resize moves few keys."""
        if self.hosts == 1:
            return 0
        state, host, jump = int.from_bytes(hashlib.blake2b(form, digest_size=8).digest()), 0, 0
        while jump < self.hosts:
            host, state = jump, (state * 2862933555777941757 + 1) & _MASK
            jump = ((host + 1) << 31) // ((state >> 33) + 1)
        return host


NO_LAYOUT = Layout(0, 1)
"""What a host assumes until it has read the store. The first stored generation is 1."""


class Moved(Exception):
    """A host's answer that it does not serve a key, or has ceased to. The caller sends the call again."""

    def __init__(self, layout: Layout, has_run: bool) -> None:
        super().__init__(layout, has_run)
        self.layout, self.has_run = layout, has_run


class Ending:
    """Follows the items of a stream that has changed its state. The host stores that state only if the caller then
    says, with `Host.take_end`, that the reader has asked for more."""


def host_method(name: str) -> MethodSpec:
    """Describe `DELETE` or `END_OF_STREAM`, which hosts have beside the user's methods."""
    return MethodSpec(name, inspect.Signature(), None, False, None, False, range(1))


def form_of(key: object) -> bytes:
    """Return a key's *form*: the bytes by which it is routed and stored, which are the same for equal keys."""
    if key is None:
        raise TypeError("None cannot be the key of a keyed actor. Use a str, an int or a tuple, for example.")
    if len(form := canonical_bytes(key)) > _MAX_KEY_BYTES:
        raise ValueError(f"The key {show(key)} takes {len(form):,} bytes, and the limit is 1,000. Use a hash of it.")
    return form


def show(key: object) -> str:
    return _SHORT.repr(key)
