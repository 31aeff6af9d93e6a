"""Actors on Ray."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import ssl
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray
import ray.cloudpickle
from ray.dag import DAGNode
from ray.exceptions import AsyncioActorExit, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..._codec.payloads import BufferPayload, Payload, size_of
from ..._errors import Error
from ..._graph.placeholders import Placeholder
from ..._interfaces import ActorConfig, Backend, ConfigureMesh, Gone
from ..._parts import parts
from ..._transport import service
from . import dags, placement, private
from .embedded import Embedded
from .forks import Forks
from .pickling import Pickler, Stored
from .references import CONTROL, RayRef, connection
from .shells import shell_class
from .sources import Sources

_INLINE_BYTES = 80 * 1024  # Ray keeps arguments of under 100 KiB with the actor's record
_NO_CLIENT = (
    "asyncdag does not work through Ray Client (ray://), as callers need direct links to the actors. "
    "Run the program on a node of the cluster, for example with `ray job submit`."
)


class RayBackend(Backend):
    name = "ray"
    pickler = Pickler
    polls = True

    def __init__(self, options: Mapping[str, Any], namespace: str, prepare: Callable[[], object]) -> None:
        """`prepare` is run in each new actor's process, to give it a backend too."""
        self._prepare = prepare
        self._detached: list[Payload] = []
        self._stop: Callable[[], None] | None = None
        if private.is_client():
            raise Error(_NO_CLIENT)
        if not ray.is_initialized():
            options = {**options, "namespace": namespace}
            if threading.current_thread() is threading.main_thread():
                self._start(options)
            else:  # Ray's processes end with the thread that started them
                service.spawn(self._start_here(options), on=service.Blocking).result()
        self.node = ray.get_runtime_context().get_node_id()
        self.ip = ray.util.get_node_ip_address()
        self.transient = private.in_worker() and ray.get_runtime_context().get_actor_id() is None
        self._connection = connection()
        parts[Sources].join()
        parts[Forks].sockets_folder = private.sockets_folder()

    def _start(self, options: dict[str, Any]) -> None:
        address = options.get("address") or os.environ.get("RAY_ADDRESS") or "local"
        if "://" in address:
            raise Error(_NO_CLIENT)
        # Ray points `breakpoint()` at its own debugger, and leaves it so when it has gone.
        self._debugger = {name: value for name, value in os.environ.items() if name == "PYTHONBREAKPOINT"}
        if address == "local":
            self._stop = Embedded(options).close
        else:
            ray.init(**{"logging_level": logging.WARNING, **options, "address": address})
            self._stop = ray.shutdown

    async def _start_here(self, options: dict[str, Any]) -> None:
        with private.no_signal_warning():
            self._start(options)

    def connected(self) -> bool:
        return connection() == self._connection

    def close(self) -> None:
        parts[Forks].sockets_folder = None
        reservations = parts[placement.Reservations]
        for actor in list(reservations.groups) if self.connected() else ():
            reservations.release(actor)
        reservations.groups.clear()
        if self._stop is not None and (self.connected() or not ray.is_initialized()):
            self._stop()
            os.environ.pop("PYTHONBREAKPOINT", None)
            os.environ.update(self._debugger)

    def disown(self) -> None:
        private.skip_shutdown()

    def spawn(self, config: ActorConfig, options: Mapping[str, object]) -> RayRef:
        if CONTROL in config.spec.limits:
            raise ValueError(f"The concurrency group {CONTROL!r} is the library's own. Choose another name.")
        # Once an actor has started, Ray lets go of its large arguments and of their references. A restart needs both.
        keep = config.spec.restarts and isinstance(config.recipe, BufferPayload)
        if keep and size_of(config.recipe) > _INLINE_BYTES:
            config = config._replace(recipe=ray.put(config.recipe))
        ref = RayRef(shell_class(config.spec).options(**options).remote(self._prepare, config))
        if keep and not ref.is_weak:
            ref.recipe = config.recipe
            if options.get("lifetime") == "detached":
                self._detached.append(config.recipe)
        return ref

    def spawn_mesh(self, configure: ConfigureMesh, options: Mapping[str, object], size: int, strategy: str) -> RayRef:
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
        return Stored(ray.put(payload))

    def find(self, name: str, namespace: str | None) -> RayRef:
        return RayRef(ray.get_actor(name, namespace))

    async def revive(self, token: bytes) -> RayRef:
        return await service.blocking(self._revive, token)  # the first time, Ray loads the actor's class from the GCS

    def _revive(self, token: bytes) -> RayRef:
        if not self.connected():
            raise Gone("Ray has been shut down")
        return RayRef(ray.cloudpickle.loads(token))

    def socket_folder(self) -> str:
        # With a socket's name, no longer than Ray's own paths there, which it has checked against the system's limit.
        return os.path.join(private.sockets_folder(), "a")

    def gpus(self) -> tuple[str, ...]:
        return tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))

    def nearby(self) -> dict[str, object]:
        # Ray places an actor that asks for no resource at random, whatever its soft affinity. So ask for a byte.
        return {"memory": 1, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=True)}

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            return None
        return _tls(server, *(os.environ[f"RAY_TLS_{name}"] for name in ("SERVER_CERT", "SERVER_KEY", "CA_CERT")))

    async def is_running(self, node: str, pid: int) -> bool:
        if node == self.node:
            return _is_running(pid)
        if not self.connected():  # Ray would start a cluster of its own
            return False
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        with contextlib.suppress(RayError):
            answer = await service.blocking(_is_running_there.options(scheduling_strategy=strategy).remote, pid)
            return bool(await answer)
        return False

    def is_exit(self, error: BaseException) -> bool:
        return issubclass(type(error), AsyncioActorExit)

    def is_foreign(self, value: object) -> bool:
        return isinstance(value, DAGNode)

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        return dags.adopt(node, inputs, resolve)


@functools.cache
def _tls(server: bool, certificate: str, key: str, authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # the actor's secret tells which peer it is; the certificate, that it is Ray's
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)
    context.load_verify_locations(authority)
    return context


def _is_running(pid: int) -> bool:
    import psutil  # Ray ships it

    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return False
    return status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


_is_running_there = ray.remote(num_cpus=0, max_retries=0)(_is_running)
