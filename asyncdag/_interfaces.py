"""What lower layers need of higher ones."""

from __future__ import annotations

import abc
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

T = TypeVar("T")

Payload: TypeAlias = Any
"""A captured value, in one of the forms that `_wire.codec` describes."""


class Codec(Protocol):
    def capture(self, value: object) -> Payload:
        """Encode a value, to be kept."""

    def restore(self, payload: Payload) -> Any:
        """Make a new copy of a kept value."""


class Symbolic:
    """Stands for a value that does not exist yet, so the codec refuses it."""

    __slots__ = ()


class SymbolicValue(Exception):
    """The codec met a placeholder."""


class Address(NamedTuple):
    """Where one life of an actor listens."""

    life: str
    node: str
    pid: int
    path: str
    host: str
    port: int
    secret: bytes
    actor: bytes
    """A weak reference to the actor, for `Backend.revive`."""


class Birth(NamedTuple):
    """All that a new process or thread needs to become an actor."""

    spec: Any
    recipe: Payload
    """The class, and the arguments of its `__init__`."""
    settings: Mapping[str, str]
    handle: Callable[[ActorRef], Any]


class Gone(Exception):
    """The actor did not answer, because it has died."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class ActorRef(abc.ABC):
    """A backend's reference to an actor. A strong one keeps the actor alive."""

    id: str
    is_weak: bool

    @abc.abstractmethod
    def spec(self) -> Any: ...

    @abc.abstractmethod
    def weak(self) -> ActorRef: ...

    @abc.abstractmethod
    def token(self) -> bytes:
        """What `Backend.revive` turns into a weak reference."""

    @abc.abstractmethod
    async def ask(self, function: Callable[..., Awaitable[T]], *args: Any, patient: bool = False) -> T:
        """Run `function(runtime, *args)` in the actor, off its loops, or raise `Gone`.

        A patient question waits through restarts, so for it `Gone` is final.
        """

    @abc.abstractmethod
    def submit(self, function: Callable[..., Awaitable[Payload]], *args: Any, name: str) -> Any:
        """Like `ask`, but give the backend's own kind of future for the decoded result."""

    @abc.abstractmethod
    async def terminate(self) -> None:
        """End the actor for good, in an orderly way, and wait for that."""

    @abc.abstractmethod
    async def finish_submitted(self) -> None:
        """Wait for the calls that this process has submitted so far."""

    @abc.abstractmethod
    async def has_ended(self) -> bool:
        """Whether the actor is known to be dead for good."""

    @abc.abstractmethod
    def kill(self, restart: bool) -> None: ...


class Backend(abc.ABC):
    """Places, starts, restarts and finds actors."""

    name: str
    node: str
    ip: str
    pickler: type[Any]
    polls: bool

    @abc.abstractmethod
    def spawn(self, birth: Birth, options: Mapping[str, Any]) -> ActorRef:
        """Start an actor. The reference is weak only if `get_if_exists` found one instead."""

    @abc.abstractmethod
    def find(self, name: str, namespace: str | None) -> ActorRef:
        """Give a weak reference to a named actor, or raise `ValueError`."""

    @abc.abstractmethod
    def revive(self, token: bytes) -> ActorRef: ...

    @abc.abstractmethod
    def socket_folder(self) -> str: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def connected(self) -> bool:
        return True

    def nearby(self) -> dict[str, Any]:
        """The options that place an actor on this node, if it has room."""
        return {}

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        return None

    async def is_running(self, node: str, pid: int) -> bool:
        """Whether a process that answers nothing is at work, as opposed to frozen or cut off."""
        return True

    def is_exit(self, error: BaseException) -> bool:
        """Whether a method raised this to end its actor."""
        return False

    def is_foreign(self, value: object) -> bool:
        """Whether this is a node of the backend's own kind of graph."""
        return False

    def adopt(self, node: Any, inputs: Any, resolve: Callable[[Any], Any]) -> Any:
        """Translate a foreign node into a placeholder, or a list of values for a node that only gathers."""
        raise NotImplementedError


class Active:
    """Holds the backend of this process, between `init` and `shutdown`."""

    backend: Backend | None = None


def current_backend() -> Backend:
    if Active.backend is None:
        raise RuntimeError("asyncdag has been shut down. Call asyncdag.init() and make new actors.")
    return Active.backend
