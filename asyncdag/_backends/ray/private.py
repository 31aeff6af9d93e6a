"""Wrappers for every private Ray API that the project uses, including those of Ray's copy of cloudpickle.

Keeping them in one module shows what a Ray upgrade can break. Each has a test that fails when Ray changes it.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import ctypes
import functools
import inspect
import logging
import os
import pathlib
import secrets
import signal
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

import ray
from ray._private import node, ray_constants, ray_logging, services, state, worker
from ray._private.authentication import authentication_token_setup
from ray.actor import ActorHandle
from ray.cloudpickle import cloudpickle
from ray.core.generated import gcs_pb2
from ray.dag import DAGNode
from ray.util.placement_group import PlacementGroup

ActorTableData: TypeAlias = gcs_pb2.ActorTableData
"""The GCS's record of an actor."""

_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # Despite its name, it works on Linux too.
_FUNCTIONS = ray_constants.KV_NAMESPACE_FUNCTION_TABLE


@contextlib.contextmanager
def loopback_only(*, dashboard: bool) -> Iterator[None]:
    """Make a Ray head that starts within this block bind only 127.0.0.1, and send no requests to other hosts.

    Ray's API server queries the cloud metadata addresses to learn which cloud it is on, even with usage statistics off.
    Only the dashboard needs that server, so the server is not started unless `dashboard` is true.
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
    """Suppress the warning that `ray.init` logs off the main thread, where it cannot set its SIGTERM handler."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("SIGTERM handler is not set")

    worker.logger.addFilter(keep)
    try:
        yield
    finally:
        worker.logger.removeFilter(keep)


def skip_shutdown() -> None:
    """In a forked child, skip Ray's clean-up at exit, which would wait for threads that only the parent has."""
    atexit.unregister(ray.shutdown)
    # Hide the core worker. Otherwise, freeing a handle would use the parent's socket to tell the cluster that the
    # handle is gone.
    core_worker = vars(worker.global_worker).pop("core_worker", None)
    never_freed = [core_worker, worker.global_worker, worker._global_node, state.state]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(never_freed))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Once Python has finalised, exit before Ray's C++ destructors can run.
        libc.on_exit(libc._exit, None)


def handles_sigterm() -> bool:
    """Return whether Ray installed this process's current SIGTERM handler."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", None) in (worker.__name__, node.__name__)


def cluster_id() -> str:
    return str(worker.global_worker.gcs_client.cluster_id.hex())


def sockets_folder() -> str:
    """Return the folder that holds Ray's own Unix sockets on this Ray node."""
    return str(worker._global_node.get_sockets_dir_path())


def raylet_pid() -> int:
    """Return the raylet's process id. This process must be the one that started Ray."""
    return int(worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)


def logs_folder() -> str:
    """Return the folder that holds Ray's logs on this Ray node."""
    return str(worker._global_node.get_logs_dir_path())


def output_files() -> list[pathlib.Path]:
    """Return the stdout and stderr files of all workers on this Ray node, whatever their job."""
    return [path for kind in ("out", "err") for path in pathlib.Path(logs_folder()).glob(f"worker-*.{kind}")]


def is_log_header(line: str) -> bool:
    """Return whether a line in a worker's file is metadata for Ray's log monitor, which does not forward such lines."""
    headings = ray_constants.LOG_PREFIX_JOB_ID, ray_constants.LOG_PREFIX_ACTOR_NAME, ray_constants.LOG_PREFIX_TASK_NAME
    return line.startswith(headings)


def is_output_of(job: str, path: pathlib.Path, first_lines: list[str]) -> bool:
    """Return whether an output file belongs to a worker of `job`.

    The file's name includes the job's id only if that job started the worker. Otherwise a header line gives the id.
    """
    return f"-{job}-" in path.name or ray_constants.LOG_PREFIX_JOB_ID + job in first_lines


def shows_output() -> bool:
    """Return whether this process is a Ray driver that displays what its workers print."""
    return any(name == "ray_print_logs" for name, _ in ray_logging.global_worker_stdstream_dispatcher.handlers)


def filter_output(change: Callable[[list[str]], list[str]]) -> Callable[[], None]:
    """Pass each batch of workers' output lines through `change` before the Ray driver displays it.

    Return a function that removes the filter. That function blocks until the last batch that `change` saw has been
    displayed.
    """
    dispatcher, name = ray_logging.global_worker_stdstream_dispatcher, f"asyncdag {secrets.token_hex(8)}"

    def handle(batch: dict[str, Any]) -> None:
        batch["lines"] = change(batch["lines"])

    dispatcher.handlers = [(name, handle), *dispatcher.handlers]  # `add_handler` would put ours after Ray's.
    return lambda: dispatcher.remove_handler(name)


def put_for_job(name: str, value: bytes, actor: str | None = None) -> None:
    """Store a value in the GCS, under this process's job or else under the job of the actor whose id is `actor`.

    Ray deletes the value once that job and all of its detached actors have ended.
    """
    worker.global_worker.gcs_client.internal_kv_put(_job_key(name, actor), value, True, _FUNCTIONS)


def get_for_job(name: str, actor: str | None = None) -> bytes | None:
    """Return the value that `put_for_job` stored, or `None` if there is none."""
    value: bytes | None = worker.global_worker.gcs_client.internal_kv_get(_job_key(name, actor), _FUNCTIONS)
    return value


def delete_for_job(name: str, actor: str | None, seconds: float) -> None:
    """Delete a value that `put_for_job` stored. Raise `RayError` if the GCS has not answered after `seconds`."""
    worker.global_worker.gcs_client.internal_kv_del(_job_key(name, actor), False, _FUNCTIONS, seconds)


def _job_key(name: str, actor: str | None) -> bytes:
    job = worker.global_worker.current_job_id if actor is None else ray.ActorID.from_hex(actor).job_id
    # Ray deletes keys with this prefix when it cleans up the job. Any other key would last as long as the cluster.
    return f"RemoteFunction:{job.hex()}:asyncdag:{name}".encode()


def local_addresses() -> list[str]:
    """Return the GCS address of each Ray that has a node on this machine, as the raylets' command lines give it."""
    services.find_gcs_addresses.cache_clear()
    return sorted(services.find_gcs_addresses())


class Gcs:
    """Reads a cluster's records. The process need not have joined the cluster, and does not join it."""

    SECONDS = 10
    """The limit on a request. Ray ends a process whose request without a limit has found no GCS for a minute."""

    def __init__(self, client: Any, tables: state.GlobalState) -> None:
        self._client = client
        self._tables = tables

    @classmethod
    def joined(cls) -> Gcs:
        """Return a reader for the cluster that `ray.init` has joined."""
        return cls(worker.global_worker.gcs_client, state.state)

    @classmethod
    def connect(cls, address: str) -> Gcs:
        """Connect with this user's token. This method blocks, and raises `AuthenticationError` if Ray refuses."""
        # Without this check, a missing token would abort the process.
        authentication_token_setup.ensure_token_if_auth_enabled(create_token_if_missing=False)
        client, tables = ray._raylet.GcsClient(address=address), state.GlobalState()
        tables._initialize_global_state(
            ray._raylet.GcsClientOptions.create(address, client.cluster_id.hex(), False, False)
        )
        return cls(client, tables)

    async def live_actors(self, actor: str | None) -> list[gcs_pb2.ActorTableData]:
        """Return the record of each actor that is not dead, or only that of the actor with the given id."""
        # Ask by state, because the GCS also remembers up to 100,000 dead actors. If an actor moves on between two
        # answers, the later answer replaces the earlier.
        records, id = {}, actor and ray.ActorID.from_hex(actor)
        for name in ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING", "ALIVE"):
            asked = self._client.async_get_all_actor_info(id, actor_state_name=name, timeout=self.SECONDS)
            records.update(await asyncio.shield(asked))
        return list(records.values())

    async def values(self, names: Iterable[tuple[str, str]]) -> list[bytes | None]:
        """Return what `put_for_job` has stored, for each pair of its arguments `name` and `actor`."""
        keys = [_job_key(name, actor) for name, actor in names]
        found = await asyncio.shield(self._client.async_internal_kv_multi_get(keys, _FUNCTIONS, self.SECONDS))
        return [found.get(key) for key in keys]

    async def values_of_all_jobs(self, prefix: str) -> list[bytes]:
        """Return the values that any job has stored under a name that starts with `prefix`."""
        keys = await asyncio.shield(self._client.async_internal_kv_keys(b"RemoteFunction:", _FUNCTIONS, self.SECONDS))
        keys = [key for key in keys if f":asyncdag:{prefix}".encode() in key]
        found = await asyncio.shield(self._client.async_internal_kv_multi_get(keys, _FUNCTIONS, self.SECONDS))
        return list(found.values())

    async def put(self, name: str, value: bytes) -> None:
        """Do what `put_for_job` does, without blocking. The process must have joined the cluster."""
        key = _job_key(name, None)
        await asyncio.shield(self._client.async_internal_kv_put(key, value, True, _FUNCTIONS, self.SECONDS))

    def resources(self) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
        """Return the total resources of each node, and the free resources of each. This method blocks."""
        total, free = self._tables.total_resources_per_node(), self._tables.available_resources_per_node()
        return list(total.values()), list(free.values())

    def dead_workers(self, ids: Iterable[str]) -> set[str]:
        """Return those of these worker ids whose processes Ray knows to have ended. This method blocks."""
        accessor = self._tables._connect_and_get_accessor()
        records = {id: accessor.get_worker_info(ray.WorkerID.from_hex(id)) for id in ids}
        return {id for id, one in records.items() if one and not gcs_pb2.WorkerTableData.FromString(one).is_alive}

    def placement_group(self, id: bytes) -> dict[str, Any]:
        """Return what `ray.util.placement_group_table` would. This method blocks."""
        return dict(self._tables.placement_group_table(ray.PlacementGroupID(id)))


def waits_for_arguments(record: gcs_pb2.ActorTableData) -> bool:
    """Return whether Ray is not placing an actor yet, because a reference among its arguments has no value."""
    return bool(record.state == gcs_pb2.ActorTableData.DEPENDENCIES_UNREADY)


def awaited_task(future: asyncio.Future[Any]) -> tuple[str, str] | None:
    """If `await reference` has made this future, return the ids of the actor and the task that give the value."""
    # Ray gives `asyncio.wrap_future` a future that has the reference, and a callback's closure holds that future.
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__module__", None) == "asyncio.futures" and inspect.isfunction(callback):
            for cell in callback.__closure__ or ():
                if isinstance(reference := getattr(cell.cell_contents, "object_ref", None), ray.ObjectRef):
                    return _ids(reference.task_id())
    return None


def served_task(context: contextvars.Context) -> tuple[str, str] | None:
    """Return the ids of the actor and the Ray task that an asyncio task with this context is running."""
    task = context.get(ray._raylet.async_task_id)
    return None if task is None else _ids(task)


def _ids(task: ray.TaskID) -> tuple[str, str]:
    return task.actor_id().hex(), task.hex()


def group_loop(group: str) -> asyncio.AbstractEventLoop:
    """Return the event loop that Ray created for one of this actor's concurrency groups.

    The actor could also find the loop by making a Ray call to itself, but such a call can fail during a restart.
    """
    return group_loop_and_thread(group)[0]


def group_loop_and_thread(group: str) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Return a concurrency group's event loop, and the thread that Ray started in order to run it."""
    method = ray._raylet.PythonFunctionDescriptor("", "adopt", "")  # Ray ignores this when a group is named.
    loop, thread = worker.global_worker.core_worker.get_event_loop(method, group)
    return loop, thread


def in_worker() -> bool:
    """Return whether this process is a Ray worker, as opposed to a Ray driver."""
    return bool(worker.global_worker.mode == ray.WORKER_MODE)


def worker_id() -> str:
    """Return the id of this process if it is a Ray worker, and otherwise `""`. A driver's death ends its job."""
    return str(ray.get_runtime_context().get_worker_id()) if in_worker() else ""


def is_client() -> bool:
    """Return whether this process is connected through Ray Client (`ray://`)."""
    return bool(ray.util.client.ray.is_connected())


def actor_id(handle: ActorHandle) -> str:
    return str(handle._actor_id.hex())


def actor_class_name(handle: ActorHandle) -> str:
    return str(handle._ray_actor_creation_function_descriptor.class_name).rpartition(".")[2]


def is_dead(handle: ActorHandle) -> bool | None:
    """Return whether this process has been told that the actor is permanently dead.

    Return `None` if Ray is not tracking the actor's state here, which it starts to do at the first call to the actor.
    """
    state = handle._get_local_state()
    return bool(state == gcs_pb2.ActorTableData.DEAD) if state else None


def is_restarting(handle: ActorHandle) -> bool:
    """Return whether this process has been told that the actor is restarting."""
    return bool(ray.is_initialized() and handle._get_local_state() == gcs_pb2.ActorTableData.RESTARTING)


async def _records(actor: str) -> list[gcs_pb2.ActorTableData]:
    """Ask the GCS for its record of the actor with this id. The list is empty if the GCS has none."""
    # Shield the future, because Ray sets its result even if it has been cancelled.
    asked = worker.global_worker.gcs_client.async_get_all_actor_info(ray.ActorID.from_hex(actor))
    return list((await asyncio.shield(asked)).values())


async def restarts(actor: str) -> int:
    """Ask the GCS how many times an actor has been restarted."""
    return max((record.num_restarts for record in await _records(actor)), default=0)


async def nodes_of_job() -> set[str]:
    """Ask the GCS for the ids of the Ray nodes on which this job's actors are running, or were when they died."""
    asked = worker.global_worker.gcs_client.async_get_all_actor_info(job_id=worker.global_worker.current_job_id)
    nodes = {record.address.node_id.hex() for record in (await asyncio.shield(asked)).values()}
    return nodes - {"", ray.NodeID.nil().hex()}  # Both of these ids mean "no node".


async def placement_group(handle: ActorHandle) -> PlacementGroup | None:
    """Ask the GCS for an actor's placement group. Return `None` if the actor has none."""
    groups = [record.placement_group_id for record in await _records(actor_id(handle)) if record.placement_group_id]
    return PlacementGroup(ray.PlacementGroupID(groups[0])) if groups else None


async def is_recorded_dead(actor: str) -> bool | None:
    """Ask the GCS whether an actor is permanently dead. Return `None` if the GCS has no record of the actor."""
    records = await _records(actor)
    return bool(records[0].state == gcs_pb2.ActorTableData.DEAD) if records else None


async def latest_worker(actor: str) -> bytes:
    """Ask the GCS for the id of an actor's most recent worker. The id is empty if the actor has never had a worker."""
    records = await _records(actor)
    return bytes(records[0].address.worker_id) if records else b""


def is_worker_alive(worker_id: bytes) -> bool:
    """Ask the GCS whether a worker's process is running. This function blocks."""
    record = state.state._connect_and_get_accessor().get_worker_info(ray.WorkerID(worker_id))
    return bool(record and gcs_pb2.WorkerTableData.FromString(record).is_alive)


def draining_nodes() -> set[str]:
    """Ask the GCS for the ids of the Ray nodes that are being drained. This function blocks."""
    return set(state.state.get_draining_nodes())


def is_weak(handle: ActorHandle) -> bool:
    """Return whether a handle is weak, which means that it does not keep its actor alive."""
    return bool(handle._ray_weak_ref)


def weak_copy(handle: ActorHandle) -> ActorHandle:
    copy = object.__new__(type(handle))
    vars(copy).update(vars(handle), _ray_weak_ref=True)
    return copy


def parameters(handle: ActorHandle, method: str) -> list[inspect.Parameter]:
    """Return the parameters of an actor's method, read from the handle. An unknown method gives an empty list."""
    return list(handle._ray_method_signatures.get(method, ()))


def function_by_value(pickler: ray.cloudpickle.Pickler, function: types.FunctionType) -> tuple[object, ...]:
    """Return cloudpickle's by-value reduction of a function, changed so that closure cells stay shared.

    If two functions in one pickle share a closure variable, cloudpickle gives each copy a separate variable. With this
    reduction the copies share one, as the originals do.
    """
    make, (*arguments, blanks), *rest = pickler._dynamic_function_reduce(function)
    if blanks:  # Cloudpickle creates the function with blank cells, and fills them later. Reuse one for each cell.
        cells = zip(function.__closure__ or (), blanks, strict=True)
        blanks = tuple(pickler.globals_ref.setdefault(id(cell), (cell, blank))[1] for cell, blank in cells)
    return make, (*arguments, blanks), *rest


def class_by_value(cls: type) -> tuple[object, ...]:
    """Return cloudpickle's by-value reduction of a class, even if cloudpickle would pickle the class by name."""
    return tuple(cloudpickle._dynamic_class_reduce(cls))


def module_by_value(module: types.ModuleType) -> tuple[object, ...]:
    """Return a reduction that rebuilds a module from a copy of its globals."""
    contents = {name: value for name, value in vars(module).items() if name != "__builtins__"}
    return cloudpickle.dynamic_subimport, (module.__name__, contents)


def type_variable_by_value(variable: object) -> tuple[object, ...]:
    """Return a reduction that rebuilds a `TypeVar` without importing its module."""
    return cloudpickle._make_typevar, cloudpickle._decompose_typevar(variable)


def goes_by_name(definition: object) -> bool:
    """Return whether plain cloudpickle would pickle a function by name, as opposed to by value."""
    return bool(cloudpickle._should_pickle_by_reference(definition))


def function_fields(state: Any) -> dict[str, Any]:
    """Return the fields, such as `__globals__` and `__defaults__`, in the state of a function's reduction.

    Changing the returned dict changes what `fill_function` will set.
    """
    fields: dict[str, Any] = state[1]
    return fields


def fill_function(function: types.FunctionType, state: object) -> None:
    """Apply the state of a by-value reduction to the newly created function."""
    cloudpickle._function_setstate(function, state)


def class_id(cls: type) -> str:
    """Return cloudpickle's id for a class that is pickled by value. The id is the same in every process."""
    return str(cloudpickle._get_or_create_tracker_id(cls))


def class_with_id(class_id: str) -> type | None:
    """Return the class in this process that has the given `class_id`, or `None`."""
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)
    return cls


def make_enum(
    bases: tuple[type, ...], name: str, qualname: str, module: str, class_id: str, body: dict[str, object]
) -> type:
    """Create an enum with the given body. If this process already has the class with `class_id`, return that one."""
    cls: type = cloudpickle._make_skeleton_enum(bases, name, qualname, body, module, class_id, None)
    return cls


def fill_class(cls: type, state: object) -> None:
    """Apply the state of a by-value reduction to a class, bypassing any hook from `intercept_fill_class`."""
    inspect.unwrap(cloudpickle._class_setstate)(cls, state)


def intercept_fill_class(take: Callable[[type, dict[str, object]], bool]) -> None:
    """Install a hook for the by-value classes that arrive in Ray's own pickles.

    Cloudpickle calls `take(cls, attributes)` before it sets a class's attributes, and sets them only if `take` returns
    `False`.
    """
    fill = cloudpickle._class_setstate

    @functools.wraps(fill)  # Pickles refer to this function by name, so it must keep the original's name.
    def fill_unless_taken(cls: type, state: Any) -> type:
        return cls if take(cls, class_attributes(state)) else cast(type, fill(cls, state))

    cloudpickle._class_setstate = fill_unless_taken


def class_attributes(state: tuple[dict[str, object], object]) -> dict[str, object]:
    """Return the attributes in the state of a class's reduction. Changing the dict changes what `fill_class` sets."""
    return state[0]


def keep_slots(cls: type, arguments: tuple[Any, ...], state: tuple[dict[str, object], object]) -> None:
    """Edit a class's reduction in place, so that the receiver's copy of the class has the same `__slots__`.

    Cloudpickle's copy would store its instances' attributes in a `__dict__`. Such an instance cannot be unpickled as
    the original class when it is sent back.
    """
    # Skip empty `__slots__`, which make no difference here, and which `NamedTuple` refuses to be given.
    if slots := vars(cls).get("__slots__"):
        _, _, _, namespace, *_ = arguments
        namespace["__slots__"] = slots
        attributes = class_attributes(state)
        for name, value in list(attributes.items()):
            # Cloudpickle removes the descriptors of slots, but misses those with mangled (`__private`) names.
            if type(value) is types.MemberDescriptorType and value.__objclass__ is cls:
                del attributes[name]


def is_class_reduction(reduction: object) -> bool:
    """Return whether `reduction` is cloudpickle's by-value reduction of a class."""
    return isinstance(reduction, tuple) and reduction[-1] is cloudpickle._class_setstate


def bound_actor(method_node: DAGNode) -> ActorHandle | None:
    """Return the actor handle on which a method node was bound, or `None` if it was bound on a `ClassNode`."""
    return method_node._get_actor_handle()


def bound_function(task_node: DAGNode) -> Callable[..., Any]:
    """Return the plain function that a task node runs."""
    return task_node._body  # type: ignore[no-any-return]


def bind_index(method_node: DAGNode) -> int:
    """Return a method node's position among the nodes that were bound on the same actor handle."""
    return int(method_node._get_bind_index())


def selects_attribute(input_attribute_node: DAGNode) -> bool:
    """Return whether the node stands for an attribute of the input (`inp.key`), as opposed to an item (`inp[key]`)."""
    return bool(input_attribute_node.get_other_args_to_resolve()["accessor_method"] == "__getattr__")
