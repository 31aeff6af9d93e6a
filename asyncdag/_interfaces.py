"""What the core needs of a backend, and of the session that puts them together."""

from __future__ import annotations

import abc
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ._codec.payloads import Payload
from ._codec.values import ValuePickler
from ._graph.foreign import ForeignGraphs
from ._graph.specs import ActorSpec

T = TypeVar("T")

LATEST = ""
"""Stands for an actor's latest life, in place of its name."""


class ActorConfig(NamedTuple):
    """All that a new process or thread needs to become an actor."""

    spec: ActorSpec
    recipe: Payload
    """The class, and the arguments of its `__init__`."""
    settings: Mapping[str, str]
    handle: Callable[[ActorRef], object]


ConfigureMesh: TypeAlias = Callable[[Sequence[Mapping[str, object]]], ActorConfig]
"""Returns what makes rank 0, given the options with which that is to spawn each of the other ranks."""


class Gone(Exception):
    """The actor did not answer, because it has died."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class ActorRef(abc.ABC):
    """A backend's reference to an actor. A strong one keeps the actor alive."""

    id: str
    is_weak: bool
    is_shared = False
    """Whether it has been pickled, so that another process may have a copy."""

    @abc.abstractmethod
    def spec(self) -> ActorSpec: ...

    @abc.abstractmethod
    def weak(self) -> ActorRef: ...

    @abc.abstractmethod
    def token(self) -> bytes:
        """Return what `Backend.revive` turns into a weak reference."""

    @abc.abstractmethod
    async def ask(self, function: Callable[..., Awaitable[T]], *args: object, patient: bool = False) -> T:
        """Run `function(process, *args)` in the actor, off its loops, or raise `Gone`.

        A patient question waits through restarts, so for it `Gone` is final.
        """

    @abc.abstractmethod
    def submit(self, function: Callable[..., Awaitable[Payload]], *args: object, name: str) -> Awaitable[Any]:
        """Like `ask`, but return the backend's own kind of future for the decoded result."""

    @abc.abstractmethod
    async def terminate(self) -> None:
        """End the actor for good, in an orderly way, and wait for that."""

    @abc.abstractmethod
    async def finish_submitted(self) -> None:
        """Wait for the calls that this process has submitted so far."""

    @abc.abstractmethod
    async def has_ended(self) -> bool:
        """Return whether the actor is known to be dead for good."""

    @abc.abstractmethod
    def kill(self, restart: bool) -> None:
        """It may block."""

    @abc.abstractmethod
    def leave_note(self, life: str, text: str) -> None:
        """Keep a text about one life of the actor where it outlasts that. It may block."""

    @abc.abstractmethod
    def read_note(self, life: str) -> str:
        """It is empty if none was left. It may block."""

    async def why_unplaced(self) -> str:
        """For a mesh that is waiting for room in the cluster, return what it needs."""
        return ""


class Backend(ForeignGraphs, abc.ABC):
    """Places, starts, restarts and finds actors."""

    name: str
    node: str
    ip: str
    pickler: type[ValuePickler]
    polls: bool
    is_one_process = False
    transient = False
    """Whether this process runs a passing task, and so is kept on with nobody to call `shutdown`."""

    @abc.abstractmethod
    def spawn(self, config: ActorConfig, options: Mapping[str, object]) -> ActorRef:
        """Start an actor. The reference is weak only if `get_if_exists` found one instead. It may block."""

    def spawn_mesh(self, configure: ConfigureMesh, options: Mapping[str, object], size: int, strategy: str) -> ActorRef:
        """Reserve room for all the ranks until rank 0 has died for good, and start rank 0. It may block."""
        return self.spawn(configure([{}] * (size - 1)), options)

    def store(self, payload: Payload) -> object:
        """Return what any machine unpickles as the payload's value, fetching that from this one. It may block."""
        raise NotImplementedError

    @abc.abstractmethod
    def find(self, name: str, namespace: str | None) -> ActorRef:
        """Return a weak reference to a named actor, or raise `ValueError`. It may block."""

    @abc.abstractmethod
    async def revive(self, token: bytes) -> ActorRef: ...

    @abc.abstractmethod
    def socket_folder(self) -> str: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let the process end without waiting for the backend, or ending it."""

    def connected(self) -> bool:
        return True

    def gpus(self) -> tuple[str, ...]:
        """Return the ids of the GPUs that this actor has been given."""
        return ()

    def nearby(self) -> dict[str, object]:
        """Return the options that place an actor on this node, if it has room."""
        return {}

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        return None

    async def is_running(self, node: str, pid: int) -> bool:
        """Return whether a process that answers nothing is at work, as opposed to frozen or cut off."""
        return True

    def is_exit(self, error: BaseException) -> bool:
        """Return whether a method raised this to end its actor."""
        return False


class SessionStarter(Protocol):
    def ensure(self) -> None:
        """Start a session, unless there is one whose backend is still there."""
