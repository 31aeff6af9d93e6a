"""Every private name of Ray's that the project uses. Each has a test that fails when Ray changes it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import inspect
import logging
import os
import signal
import types
from collections.abc import Iterator

import ray
from ray._private import node, ray_constants, state, worker
from ray.actor import ActorHandle
from ray.cloudpickle import cloudpickle
from ray.core.generated import gcs_pb2
from ray.dag import DAGNode
from ray.util.placement_group import PlacementGroup

_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, it works on Linux too
_FUNCTIONS = ray_constants.KV_NAMESPACE_FUNCTION_TABLE


@contextlib.contextmanager
def loopback_only(*, dashboard: bool) -> Iterator[None]:
    """Have a head that starts in this block bind 127.0.0.1, and ask nothing of the outside.

    The API server asks the cloud metadata addresses which cloud it is on, even with usage statistics off. Only the
    dashboard needs it.
    """
    variables = {_CLUSTER_SWITCH: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in variables}
    enabled, start_api_server = ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    os.environ.update(variables)
    ray_constants.ENABLE_RAY_CLUSTER = False
    if not dashboard:
        node.Node.start_api_server = lambda *args, **kwargs: None
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server = enabled, start_api_server
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def no_signal_warning() -> Iterator[None]:
    """Keep `ray.init`, off the main thread, from warning that it has set no signal handler."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("SIGTERM handler is not set")

    worker.logger.addFilter(keep)
    try:
        yield
    finally:
        worker.logger.removeFilter(keep)


def skip_shutdown() -> None:
    """Keep a forked child from shutting Ray down as it exits, which would wait for threads that it does not have."""
    atexit.unregister(ray.shutdown)
    # Without a core worker, a handle that is freed does not tell the cluster, on the parent's socket, that it has gone.
    core_worker = vars(worker.global_worker).pop("core_worker", None)
    never_freed = [core_worker, worker.global_worker, worker._global_node, state.state]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(never_freed))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # once Python has finished, end before Ray's C++ destructors
        libc.on_exit(libc._exit, None)


def handles_sigterm() -> bool:
    """Return whether this process's handler of SIGTERM is one of Ray's."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", None) in (worker.__name__, node.__name__)


def sockets_folder() -> str:
    """Return where this node's Ray keeps its own Unix sockets."""
    return str(worker._global_node.get_sockets_dir_path())


def raylet_pid() -> int:
    """Return the raylet of a Ray that this process started."""
    return int(worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)


def put_for_job(name: str, value: bytes, actor: str | None = None) -> None:
    """Keep a value in the GCS until this job, or else an actor's, and its detached actors have ended."""
    worker.global_worker.gcs_client.internal_kv_put(_job_key(name, actor), value, True, _FUNCTIONS)


def get_for_job(name: str, actor: str | None = None) -> bytes | None:
    value: bytes | None = worker.global_worker.gcs_client.internal_kv_get(_job_key(name, actor), _FUNCTIONS)
    return value


def _job_key(name: str, actor: str | None) -> bytes:
    job = worker.global_worker.current_job_id if actor is None else ray.ActorID.from_hex(actor).job_id
    # Ray removes a job's functions by this prefix, and leaves any other key for the life of the cluster.
    return f"RemoteFunction:{job.hex()}:asyncdag:{name}".encode()


def group_loop(group: str) -> asyncio.AbstractEventLoop:
    """Return a group's loop. A call to this actor itself would find it too, but can fail during a restart."""
    method = ray._raylet.PythonFunctionDescriptor("", "adopt", "")  # ignored, since the group is named
    loop: asyncio.AbstractEventLoop = worker.global_worker.core_worker.get_event_loop(method, group)[0]
    return loop


def in_worker() -> bool:
    return bool(worker.global_worker.mode == ray.WORKER_MODE)


def is_client() -> bool:
    return bool(ray.util.client.ray.is_connected())


def actor_id(handle: ActorHandle) -> str:
    return str(handle._actor_id.hex())


def actor_class_name(handle: ActorHandle) -> str:
    return str(handle._ray_actor_creation_function_descriptor.class_name).rpartition(".")[2]


def is_dead(handle: ActorHandle) -> bool | None:
    """Return whether this process has heard of the actor's final death. `None` until a call has made it listen."""
    state = handle._get_local_state()
    return bool(state == gcs_pb2.ActorTableData.DEAD) if state else None


def is_restarting(handle: ActorHandle) -> bool:
    return bool(ray.is_initialized() and handle._get_local_state() == gcs_pb2.ActorTableData.RESTARTING)


async def _records(actor: str) -> list[gcs_pb2.ActorTableData]:
    # Shielded, as Ray sets the result whether or not the future has been cancelled.
    asked = worker.global_worker.gcs_client.async_get_all_actor_info(ray.ActorID.from_hex(actor))
    return list((await asyncio.shield(asked)).values())


async def placement_group(handle: ActorHandle) -> PlacementGroup | None:
    """Ask the GCS which placement group an actor was put in."""
    groups = [record.placement_group_id for record in await _records(actor_id(handle)) if record.placement_group_id]
    return PlacementGroup(ray.PlacementGroupID(groups[0])) if groups else None


async def is_recorded_dead(actor: str) -> bool | None:
    """Ask the GCS whether an actor has died for good. `None` if it does not know the actor."""
    records = await _records(actor)
    return bool(records[0].state == gcs_pb2.ActorTableData.DEAD) if records else None


def is_weak(handle: ActorHandle) -> bool:
    return bool(handle._ray_weak_ref)


def weak_copy(handle: ActorHandle) -> ActorHandle:
    copy = object.__new__(type(handle))
    vars(copy).update(vars(handle), _ray_weak_ref=True)
    return copy


def parameters(handle: ActorHandle, method: str) -> list[inspect.Parameter]:
    """Return a method's parameters, which a handle knows without asking its actor. There are none for no method."""
    return list(handle._ray_method_signatures.get(method, ()))


def function_by_value(pickler: ray.cloudpickle.Pickler, function: object) -> tuple[object, ...]:
    return tuple(pickler._dynamic_function_reduce(function))


def class_by_value(cls: type) -> tuple[object, ...]:
    return tuple(cloudpickle._dynamic_class_reduce(cls))


def module_by_value(module: types.ModuleType) -> tuple[object, ...]:
    contents = {name: value for name, value in vars(module).items() if name != "__builtins__"}
    return cloudpickle.dynamic_subimport, (module.__name__, contents)


def type_variable_by_value(variable: object) -> tuple[object, ...]:
    return cloudpickle._make_typevar, cloudpickle._decompose_typevar(variable)


def goes_by_name(definition: object) -> bool:
    """Return whether cloudpickle, left to itself, pickles a function by its name."""
    return bool(cloudpickle._should_pickle_by_reference(definition))


def fill_class(cls: type, state: object) -> None:
    cloudpickle._class_setstate(cls, state)


def is_class_reduction(reduction: object) -> bool:
    return isinstance(reduction, tuple) and reduction[-1] is cloudpickle._class_setstate


def bound_actor(method_node: DAGNode) -> ActorHandle | None:
    """Return the handle that a method node was bound on. `None` if that was a `ClassNode`."""
    return method_node._get_actor_handle()


def bind_index(method_node: DAGNode) -> int:
    return int(method_node._get_bind_index())


def selects_attribute(input_attribute_node: DAGNode) -> bool:
    return bool(input_attribute_node.get_other_args_to_resolve()["accessor_method"] == "__getattr__")
