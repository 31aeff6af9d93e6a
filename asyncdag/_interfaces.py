"""The interfaces through which the rest of the library uses a backend and the session.

A *backend* places, starts, restarts and finds actors. There are two, in `_backends/`: Ray, and threads in one process.
Each implements `Backend` and `ActorRef`, so no other layer has to import Ray. The running backend is `parts[Backend]`.

Two terms recur. An *incarnation* is one process of an actor, between restarts. A *control call* (`ActorRef.ask`)
reaches an actor through the backend and not over a link, so it works before a link exists and after one has failed.
"""

from __future__ import annotations

import abc
import asyncio
import contextvars
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ._plan.foreign import ForeignGraphs
from ._plan.specs import ActorSpec
from ._wire.addresses import Address
from ._wire.payloads import Payload
from ._wire.values import ValuePickler

T = TypeVar("T")

LATEST = ""
"""In place of an incarnation's name in `ActorRef.leave_note` and `read_note`: whichever incarnation is the latest."""


class ActorConfig(NamedTuple):
    """Everything that a new process or thread needs in order to become an actor."""

    spec: ActorSpec
    recipe: Payload
    """The encoded tuple `(cls, args, kwargs)`: the actor's class and the arguments of its `__init__`."""
    settings: Mapping[str, str]
    """The creator's `ASYNCDAG_*` environment variables, which the actor inherits unless it has its own."""
    handle: Callable[[ActorRef], object]
    """Builds the user-facing handle from a reference, so that the actor can have a handle to itself."""
    references: Mapping[int | str, object] = {}
    """The `__init__` arguments that are `.remote()` results, by position or keyword, for the backend to resolve."""


class RemoteCall(NamedTuple):
    """A `.remote()` call, as it is given to `ActorRef.submit`.

    The actor awaits `function(process, ticket, values, *args)` on a loop that is not one of the user's. `process` is
    the `ActorProcess`, `ticket` is the call's place in its caller's order, and `values` are the values of `references`.
    """

    name: str
    function: Callable[..., Awaitable[Payload]]
    args: tuple[object, ...]
    references: Sequence[object]
    """Results of other calls, which the backend waits for first. If one has failed, this call fails with its error."""
    group: str | None
    is_ordered: bool
    """Whether the call must follow its caller's earlier calls to the same group. If not, its `ticket` is `None`."""


ConfigureMesh: TypeAlias = Callable[[Sequence[Mapping[str, object]]], ActorConfig]
"""Takes the spawn options of each rank after rank 0, and returns the configuration of rank 0, which spawns them."""


class ListedActor(NamedTuple):
    """What a backend knows of an actor that has not died for good, without asking the actor."""

    id: str
    class_name: str
    name: str | None
    restarts: int
    node: str | None
    host: str | None
    pid: int | None
    address: Address | None
    """Where the present incarnation listens, or `None` if it has not said so yet."""
    lack: str = ""
    """Why no node has room for the actor, if that is so."""


ReferenceId: TypeAlias = tuple[str, str]
"""Identifies a `.remote()` call: the id of the actor that it was sent to, and the backend's id of the call, in hex."""


class ListedPool(NamedTuple):
    """A pool, as one of the processes that have it has last advertised it."""

    id: str
    version: int
    """The version of its membership. A copy's may be behind the maker's."""
    replicas: Sequence[str]
    """The ids of the serving actors."""


class Cluster(Protocol):
    """Lists the actors of a cluster, and gives what is needed to dial them. Every `Backend` is one."""

    node: str
    """The id of the Ray node that this process runs on, or `""` if the process has not joined the cluster."""

    def tls(self, *, server: bool) -> ssl.SSLContext | None: ...

    async def list_actors(self) -> list[ListedActor]: ...

    async def list_pools(self) -> list[ListedPool]: ...


class Gone(Exception):
    """The actor did not answer, because it has died."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class ActorRef(abc.ABC):
    """A backend's reference to an actor. A strong reference keeps the actor alive, and a weak one does not."""

    id: str
    is_weak: bool
    is_shared = False
    """Whether the reference has been pickled, in which case another process may have a copy."""

    @abc.abstractmethod
    def spec(self) -> ActorSpec:
        """Return the description of the actor's class."""

    @abc.abstractmethod
    def weak(self) -> ActorRef:
        """Return a weak reference to the same actor."""

    @abc.abstractmethod
    def token(self) -> bytes:
        """Return bytes that `Backend.revive` turns back into a weak reference, in any process."""

    @abc.abstractmethod
    async def ask(self, function: Callable[..., Awaitable[T]], *args: object, patient: bool = False) -> T:
        """Make a control call: await `function(process, *args)` in the actor, and return the result.

        `process` is the `ActorProcess`. The function runs on a loop that is not one of the user's.

        Raises `Gone` if the actor has died. A `patient` call waits through restarts, so there `Gone` means that the
        actor is dead for good.
        """

    @abc.abstractmethod
    def submit(self, call: RemoteCall) -> Awaitable[Any]:
        """Start a `.remote()` call. Return an awaitable of the backend's `reference_type`, for the decoded result."""

    @abc.abstractmethod
    async def terminate(self) -> None:
        """Shut the actor down in an orderly way, with no restart, and wait until it has ended."""

    @abc.abstractmethod
    async def finish_submitted(self) -> None:
        """Wait for the `.remote()` calls that this process has submitted to the actor so far."""

    @abc.abstractmethod
    async def has_ended(self) -> bool:
        """Return whether the actor is known to be dead for good."""

    @abc.abstractmethod
    async def restarts(self) -> int:
        """Return how often the actor has been restarted."""

    @abc.abstractmethod
    def kill(self, restart: bool) -> None:
        """Kill the actor at once. With `restart`, it is restarted if it has restarts left. This method may block."""

    @abc.abstractmethod
    def leave_note(self, incarnation: str, text: str) -> None:
        """Store a text about one incarnation, such as why it is ending, where the text outlasts that incarnation.

        This method may block.
        """

    @abc.abstractmethod
    def read_note(self, incarnation: str) -> str:
        """Return the text that `leave_note` stored, or an empty string if there is none. This method may block."""

    @abc.abstractmethod
    def advertise(self, address: Address) -> None:
        """In the actor itself: store where it listens, for `Backend.list_actors`. This method may block."""

    async def why_unplaced(self) -> str:
        """Say why the cluster has no room for the actor or mesh, or return `""` if nothing is known to keep it out."""
        return ""


class Backend(ForeignGraphs, abc.ABC):
    """Places, starts, restarts and finds actors."""

    name: str
    node: str
    """The id of the Ray node (the machine, not a graph's node) that this process runs on."""
    ip: str
    """The address at which other machines reach this one."""
    pickler: type[ValuePickler]
    reference_type: type
    """The class of what `.remote()` calls return."""
    polls: bool
    """Whether loops busy-poll for a moment after traffic. Threads of one process would only compete for the GIL."""
    is_one_process = False
    """Whether all actors run in the caller's process."""
    transient = False
    """Whether this process is a worker that runs a Ray task. It outlives the task, and nobody calls `shutdown`."""

    @abc.abstractmethod
    def spawn(self, config: ActorConfig, options: Mapping[str, object]) -> ActorRef:
        """Start an actor. This method may block.

        The returned reference is strong, unless the option `get_if_exists` found an existing actor.
        """

    def spawn_mesh(self, configure: ConfigureMesh, options: Mapping[str, object], size: int, strategy: str) -> ActorRef:
        """Reserve resources for all the ranks of a mesh, and start rank 0. This method may block.

        The reservation lasts until rank 0 has died for good.
        """
        return self.spawn(configure([{}] * (size - 1)), options)

    def store(self, payload: Payload) -> object:
        """Keep a payload on this machine, and return a small stand-in for it. This method may block.

        Unpickling the stand-in, on any machine, fetches the payload and gives its value.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def find(self, name: str, namespace: str | None) -> ActorRef:
        """Return a weak reference to a named actor, or raise `ValueError`. This method may block."""

    @abc.abstractmethod
    async def revive(self, token: bytes) -> ActorRef:
        """Return a weak reference to the actor that a result of `ActorRef.token` stands for."""

    @abc.abstractmethod
    async def list_actors(self) -> list[ListedActor]:
        """Return every actor of the cluster that has not died for good, whichever process made it."""

    @abc.abstractmethod
    async def list_pools(self) -> list[ListedPool]:
        """Return what each process of the cluster has last given to `advertise_pools`."""

    @abc.abstractmethod
    async def advertise_pools(self, pools: Sequence[ListedPool]) -> bool:
        """Replace the list of this process's pools. Return `False` if the cluster has not answered."""

    @abc.abstractmethod
    def awaited_references(self) -> Callable[[asyncio.Future[Any]], ReferenceId | None]:
        """Return a function that gives the id of the `.remote()` call for whose result a task is suspended on a future.

        It gives `None` for any other future. It is for one inspection, on a thread other than the future's.
        """

    @abc.abstractmethod
    def served_reference(self, context: contextvars.Context) -> ReferenceId | None:
        """Return the id of the `.remote()` call that the task with this context is serving."""

    @abc.abstractmethod
    def cluster_id(self) -> str:
        """Return a string that is the same in all the processes of this cluster, and in no other."""

    @abc.abstractmethod
    def socket_folder(self) -> str:
        """Return the folder in which actors on this machine create their Unix sockets."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the backend at `shutdown`, and end whatever it started."""

    def disown(self) -> None:
        """In a forked child, let the process exit without waiting for the parent's backend or shutting it down."""

    def connected(self) -> bool:
        """Return whether the backend is still usable. The user may have shut Ray down without telling asyncdag."""
        return True

    def gpus(self) -> tuple[str, ...]:
        """Return the ids of the GPUs that this actor has been given."""
        return ()

    def nearby(self, *, only: bool = False) -> dict[str, object]:
        """Return the spawn options that place an actor on this process's Ray node, if possible or `only` there."""
        return {}

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        """Return the TLS context for the listening or the dialling end of a TCP link, or `None` if TLS is off."""
        return None

    async def is_running(self, node: str, pid: int) -> bool:
        """Return whether an unresponsive process is still running, as opposed to suspended, dead or cut off."""
        return True

    async def draining_nodes(self) -> set[str]:
        """Return the ids of the Ray nodes that are about to be taken away."""
        return set()

    def is_exit(self, error: BaseException) -> bool:
        """Return whether an exception is the one that a method raises to end its actor, as `exit_actor` does."""
        return False


class SessionStarter(Protocol):
    """Lets a lower layer call `init` implicitly, without importing `_session.py`."""

    def ensure(self) -> None:
        """Start a session, unless there already is one whose backend is still connected."""
