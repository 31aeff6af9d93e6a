"""`RayBackend`, which connects to Ray or starts it, and runs each actor inside a Ray actor."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import signal
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
import ray.cloudpickle
from ray.dag import DAGNode
from ray.exceptions import AsyncioActorExit, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..._errors import Error
from ..._interfaces import ActorConfig, Backend, ConfigureMesh, Gone, ListedActor, ListedPool, ReferenceId
from ..._parts import parts
from ..._plan.placeholders import Placeholder
from ..._transport import service
from ..._wire.payloads import BufferPayload, Payload, size_of
from . import child_processes, dags, output, placement, private
from .actor_ref import CONTROL_GROUP, RayRef
from .cluster import RayCluster, RoomWatch, withdraw_pools
from .connections import connection
from .embedded import EmbeddedRay
from .encoded_values import StoredValue
from .forks import ForkHooks
from .pickler import Pickler
from .shell import EarlySetUp, shell_class
from .sources import SourceSharing
from .submissions import Submissions

_INLINE_BYTES = 80 * 1024
"""The largest constructor payload that is sure to survive for a restart without help.

Ray stores arguments of under 100 KiB in the actor's own record, and larger ones in the object store.
"""
_NO_CLIENT = (
    "asyncdag does not work through Ray Client (ray://), as callers need direct links to the actors. "
    "Run the program on a node of the cluster, for example with `ray job submit`."
)


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put back the program's own SIGTERM handler, such as a web server's, which `ray.init` replaces with an exit.

    A program that has no handler keeps Ray's, since that exit runs `shutdown` and so leaves the actors' lifespans.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler not in (signal.SIG_DFL, None):
            signal.signal(signal.SIGTERM, handler)


class RayBackend(Backend):
    """The backend that runs actors on Ray."""

    name = "ray"
    pickler = Pickler
    reference_type = ray.ObjectRef
    polls = True

    def __init__(self, options: Mapping[str, Any], namespace: str, prepare: Callable[[], object]) -> None:
        """Use the Ray that is already initialised, or else call `ray.init` with `options` and `namespace`.

        Each new actor's process calls `prepare`, which gives that process a session and a backend of its own.
        """
        self._prepare = prepare
        self._detached: list[object] = []
        """Keeps alive the objects that detached actors need for a restart, even after their handles are dropped."""
        self._stop: Callable[[], None] | None = None
        """The function that shuts Ray down, if this backend called `ray.init`."""
        if private.is_client():
            raise Error(_NO_CLIENT)
        if not ray.is_initialized():
            options = {**options, "namespace": namespace}
            if threading.current_thread() is threading.main_thread():
                with _keeping_sigterm_handler():
                    self._start(options)
            else:  # Ray's processes end with the thread that started them, so start them from a lasting thread.
                service.spawn(self._start_off_main_thread(options), on=service.Blocking).result()
        self.node = ray.get_runtime_context().get_node_id()
        self.ip = ray.util.get_node_ip_address()
        self.transient = private.in_worker() and ray.get_runtime_context().get_actor_id() is None
        self._connection = connection()
        self._cluster = RayCluster(private.Gcs.joined())
        self._has_advertised = False
        parts[SourceSharing].join()
        if private.in_worker():
            child_processes.share_main_module()
        parts[ForkHooks].watch(private.sockets_folder())

    def _start(self, options: dict[str, Any]) -> None:
        """Join the cluster at the configured address, or start an embedded Ray if there is no address."""
        address = options.get("address") or os.environ.get("RAY_ADDRESS") or "local"
        if "://" in address:
            raise Error(_NO_CLIENT)
        # Ray points `breakpoint()` at its own debugger and never undoes that, so save the setting for `close`.
        self._debugger = {name: value for name, value in os.environ.items() if name == "PYTHONBREAKPOINT"}
        if address == "local":
            self._stop = EmbeddedRay(options).close
        else:
            ray.init(**{"logging_level": logging.WARNING, **options, "address": address})
            self._stop = ray.shutdown

    async def _start_off_main_thread(self, options: dict[str, Any]) -> None:
        with private.no_signal_warning():
            self._start(options)

    def connected(self) -> bool:
        """Return whether this process still has the connection to Ray that it had when the backend was created."""
        return connection() == self._connection

    def close(self) -> None:
        """Remove this process's placement groups, wait for workers' output, and shut Ray down if we initialised it."""
        parts[ForkHooks].sockets_folder = None
        reservations = parts[placement.Reservations]
        for actor in list(reservations.groups) if self.connected() else ():
            reservations.release(actor)
        reservations.groups.clear()
        if self._has_advertised and self.connected():
            withdraw_pools()
        try:
            if self.connected():
                output.wait_until_shown(self.node)
        finally:
            if self._stop is not None and (self.connected() or not ray.is_initialized()):
                parts[Submissions].stop_reporting()
                service.cancel_all()
                self._stop()
                os.environ.pop("PYTHONBREAKPOINT", None)
                os.environ.update(self._debugger)

    def disown(self) -> None:
        private.skip_shutdown()

    def spawn(self, config: ActorConfig, options: Mapping[str, object]) -> RayRef:
        if CONTROL_GROUP in config.spec.limits:
            raise ValueError(f"The concurrency group {CONTROL_GROUP!r} is the library's own. Choose another name.")
        # Once an actor has started, Ray releases its large arguments and any `ObjectRef`s among its arguments. A
        # restart needs both, so the creator keeps them alive.
        references = [*config.references.values()]
        keep = config.spec.restarts and (isinstance(config.recipe, BufferPayload) or references)
        if keep and size_of(config.recipe) > _INLINE_BYTES:
            config = config._replace(recipe=ray.put(config.recipe))
        # Pass the references as top-level arguments, so that Ray resolves them before the actor takes any resources.
        config = config._replace(references=dict.fromkeys(config.references))
        prepare = EarlySetUp(self._prepare, config.settings) if references else self._prepare
        ref = RayRef(shell_class(config.spec).options(**options).remote(prepare, config, *references))
        if not (ref.is_weak or config.spec.ranks):  # `placement.watch` follows a mesh.
            parts[RoomWatch].follow(ref.id)
        if keep and not ref.is_weak:
            ref.recipe = config.recipe, references
            if options.get("lifetime") == "detached":
                self._detached.append(ref.recipe)
        return ref

    def spawn_mesh(self, configure: ConfigureMesh, options: Mapping[str, object], size: int, strategy: str) -> RayRef:
        # In both cases, a weak reference means that `get_if_exists` found a mesh and no new one was started.
        if (group := placement.given_group(options)) is not None:
            first, *others = placement.share(group, options, size)
            if not (leader := self.spawn(config := configure(others), first)).is_weak:
                placement.watch(group, leader.id, config.spec.name, self.connected)
            return leader
        group, (first, *others) = placement.reserve(options, size, strategy)
        ref = None
        try:
            ref = self.spawn(config := configure(others), first)
        finally:
            if ref is None or ref.is_weak:
                ray.util.remove_placement_group(group)
        if not ref.is_weak:
            placement.hold(group, ref.id, config.spec.name, options.get("lifetime") == "detached", self.connected)
        return ref

    def store(self, payload: Payload) -> object:
        return StoredValue(ray.put(payload))

    def find(self, name: str, namespace: str | None) -> RayRef:
        return RayRef(ray.get_actor(name, namespace))

    async def revive(self, token: bytes) -> RayRef:
        # Unpickling a handle can block: the first time, Ray loads the actor's class from the GCS.
        return await service.blocking(self._revive, token)

    def _revive(self, token: bytes) -> RayRef:
        if not self.connected():
            raise Gone("Ray has been shut down")
        return RayRef(ray.cloudpickle.loads(token))

    async def list_actors(self) -> list[ListedActor]:
        return await self._cluster.list_actors()

    async def list_pools(self) -> list[ListedPool]:
        return await self._cluster.list_pools()

    async def advertise_pools(self, pools: Sequence[ListedPool]) -> bool:
        self._has_advertised = True
        return not self.connected() or await self._cluster.store_pools(pools)

    def awaited_references(self) -> Callable[[asyncio.Future[Any]], ReferenceId | None]:
        return private.awaited_task

    def served_reference(self, context: contextvars.Context) -> ReferenceId | None:
        return private.served_task(context)

    def cluster_id(self) -> str:
        return private.cluster_id()

    def socket_folder(self) -> str:
        # The one-letter name keeps our socket paths no longer than Ray's own, which Ray has checked against the
        # system's limit.
        return os.path.join(private.sockets_folder(), "a")

    def gpus(self) -> tuple[str, ...]:
        return tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))

    def nearby(self, *, only: bool = False) -> dict[str, object]:
        # Ray ignores the soft affinity of an actor that requests no resources, so request one byte of memory.
        return {"memory": 1, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=not only)}

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        return self._cluster.tls(server=server)

    async def is_running(self, node: str, pid: int) -> bool:
        if node == self.node:
            return _is_running(pid)
        if not self.connected():  # Submitting a task would make Ray start a new cluster.
            return False
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        with contextlib.suppress(RayError):
            answer = await service.blocking(_is_running_task.options(scheduling_strategy=strategy).remote, pid)
            return bool(await answer)
        return False

    async def draining_nodes(self) -> set[str]:
        return await service.blocking(lambda: private.draining_nodes() if self.connected() else set())

    def is_exit(self, error: BaseException) -> bool:
        return issubclass(type(error), AsyncioActorExit)

    def is_foreign(self, value: object) -> bool:
        return isinstance(value, DAGNode)

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        return dags.adopt(node, inputs, resolve)


def _is_running(pid: int) -> bool:
    """Return whether a process on this machine exists, and is neither stopped nor a zombie."""
    import psutil  # Ray bundles psutil.

    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return False
    return status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


_is_running_task = ray.remote(num_cpus=0, max_retries=0)(_is_running)
