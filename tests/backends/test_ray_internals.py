"""The embedded Ray, and each private name of Ray's that `_backends/ray/private.py` uses."""

import asyncio
import enum
import inspect
import ipaddress
import logging
import os
import pathlib
import signal
import stat
import subprocess
import sys
import types
import typing

import psutil
import pytest
import ray
import ray.cloudpickle
from ray._private import node, ray_constants
from ray._private.function_manager import make_function_table_key
from ray.dag import InputNode
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from sessions import embedded_ray
from support import Worker

from asyncdag._backends.ray import private

from .watching import is_alive, wait_until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture(scope="module")
def embedded():
    """With its optional packages, Ray starts more servers, and each must listen on loopback only."""
    with embedded_ray(plain=False, num_cpus=4):
        yield


def plain_class():
    @ray.remote
    class Plain:
        def add(self, left, right=7):
            return left + right

    return Plain


@pytest.fixture(scope="module")
def plain(embedded):
    return plain_class().remote()


@pytest.fixture(scope="module")
def worker(embedded):
    return Worker.remote()


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def test_the_embedded_ray_and_its_actors_listen_on_loopback_only(worker):
    actor = await worker.apply(os.getpid)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in family}
    listeners = [c for c in psutil.net_connections("inet") if c.pid in pids and not c.raddr]
    assert {actor, private.raylet_pid()} <= {listener.pid for listener in listeners}
    assert [listener for listener in listeners if not is_loopback(listener.laddr.ip)] == []


def test_the_embedded_ray_has_no_api_server():
    assert (pathlib.Path(ray.__file__).parent / "dashboard" / "dashboard.py").exists(), "it has another name now"
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert any("gcs_server" in command for command in commands)
    assert [command for command in commands if "dashboard.py" in command] == []


async def test_rays_actor_table_holds_the_users_class_name(worker):
    actor = await worker.apply(lambda: ray.get_runtime_context().get_actor_id())
    assert ray._private.state.actors(actor)["ActorClassName"] == "Worker"


async def test_unix_sockets_are_in_a_folder_that_only_their_user_can_enter(worker):
    process = psutil.Process(await worker.apply(os.getpid))
    (path,) = {pathlib.Path(connection.laddr) for connection in process.net_connections("unix") if connection.laddr}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_loopback_only_changes_ray_for_its_block_alone(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    environment, start_api_server = dict(os.environ), node.Node.start_api_server
    with private.loopback_only(dashboard=False):
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert node.Node.start_api_server is not start_api_server
    with private.loopback_only(dashboard=True):
        assert node.Node.start_api_server is start_api_server
    assert ray_constants.ENABLE_RAY_CLUSTER
    assert os.environ == environment


def test_rays_warning_about_sigterm_is_hidden_for_one_block_and_no_other_warning_is():
    assert "SIGTERM handler is not set" in inspect.getsource(ray._private.worker.init)
    logger = logging.getLogger(ray.init.__module__)
    warning = logging.makeLogRecord({"msg": "SIGTERM handler is not set because..."})
    with private.no_signal_warning():
        assert not logger.filter(warning)
        assert logger.filter(logging.makeLogRecord({"msg": "Anything else"}))
    assert logger.filter(warning)


def test_skip_shutdown_lets_a_forked_child_exit_and_leaves_the_parents_actors():
    program = f"""
import os, signal, sys, ray
from asyncdag._backends.ray import private
ray.init(address={ray.get_runtime_context().gcs_address!r}, log_to_driver=False)
actor = ray.remote(type("Plain", (), {{"one": lambda self: 1}})).remote()
ray.get(actor.one.remote())
if (child := os.fork()) == 0:
    signal.alarm(20)
    private.skip_shutdown()
    del actor
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), ray.get(actor.one.remote()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert done.stdout.split() == ["7", "1"], done.stderr


async def test_rays_handler_of_sigterm_is_told_from_a_users(worker):
    assert private.handles_sigterm() and await worker.apply(private.handles_sigterm)
    rays = signal.signal(signal.SIGTERM, lambda *args: None)
    try:
        assert not private.handles_sigterm()
    finally:
        signal.signal(signal.SIGTERM, rays)


def test_the_folder_of_the_raylets_socket_is_found():
    assert pathlib.Path(private.sockets_folder(), "raylet").is_socket()


def test_the_raylets_process_is_found():
    assert psutil.Process(private.raylet_pid()).name() == "raylet"


def test_the_folder_of_the_raylets_log_is_found():
    assert pathlib.Path(private.logs_folder(), "raylet.out").is_file()


def test_a_workers_output_is_found_and_told_from_headings_and_from_other_jobs(plain):
    ray.get(plain.__ray_call__.remote(lambda _: [print("to a file", file=file) for file in (sys.stdout, sys.stderr)]))

    def written():
        return [path for path in private.output_files() if "to a file" in path.read_text()]

    wait_until(lambda: sorted(path.suffix for path in written()) == [".err", ".out"])
    job = ray.get_runtime_context().get_job_id()
    for path in written():
        lines = path.read_text().splitlines()
        assert [line for line in lines if not private.is_log_header(line)] == ["to a file"]
        assert private.is_output_of(job, pathlib.Path("nameless"), lines)
        assert not private.is_output_of("12345678", path, lines)


def test_the_driver_shows_workers_output_and_a_worker_does_not(plain):
    assert private.shows_output()
    assert not ray.get(plain.__ray_call__.remote(lambda _: private.shows_output()))


def test_a_filter_changes_workers_output_until_it_is_removed(plain, capsys):
    seen = []
    remove = private.filter_output(lambda lines: seen.extend(lines) or [line.upper() for line in lines])
    ray.get(plain.__ray_call__.remote(lambda _: print("filtered")))
    wait_until(lambda: "filtered" in seen)
    remove()
    assert "FILTERED" in capsys.readouterr().out
    ray.get(plain.__ray_call__.remote(lambda _: print("left alone")))
    wait_until(lambda: "left alone" in capsys.readouterr().out)


async def test_an_actor_that_was_never_placed_adds_nothing_to_the_nodes_of_its_job(plain):
    await plain.add.remote(1)
    unplaced = plain_class().options(resources={"absent": 1}).remote()
    while await private.is_recorded_dead(private.actor_id(unplaced)) is None:
        await asyncio.sleep(0.01)
    assert await private.nodes_of_job() == {ray.get_runtime_context().get_node_id()}
    ray.kill(unplaced)
    while not await private.is_recorded_dead(private.actor_id(unplaced)):
        await asyncio.sleep(0.01)
    assert await private.nodes_of_job() == {ray.get_runtime_context().get_node_id()}


async def test_a_worker_is_told_from_the_driver(worker):
    assert not private.in_worker()
    assert await worker.apply(private.in_worker)


def test_an_ordinary_driver_is_not_taken_for_ray_client():
    assert private.is_client() is False


def test_a_handle_gives_the_id_that_its_actor_sees(plain):
    expected = ray.get(plain.__ray_call__.remote(lambda _: ray.get_runtime_context().get_actor_id()))
    assert private.actor_id(plain) == expected


def test_a_handle_gives_the_name_of_its_class(plain):
    assert private.actor_class_name(plain) == "Plain"


def test_an_actors_handle_to_itself_is_weak_and_its_creators_is_not(plain):
    assert not private.is_weak(plain)
    assert ray.get(plain.__ray_call__.remote(lambda _: private.is_weak(ray.get_runtime_context().current_actor)))


def test_weak_copy_can_call_its_actor_but_does_not_keep_it_alive():
    handle = ray.remote(type("Brief", (), {"pid": lambda self: os.getpid()})).remote()
    weak = private.weak_copy(handle)
    revived = ray.cloudpickle.loads(ray.cloudpickle.dumps(weak))
    assert private.is_weak(weak) and private.is_weak(revived)
    process = psutil.Process(ray.get(revived.pid.remote()))
    del handle
    wait_until(lambda: not is_alive(process))


def test_a_handle_tells_an_unknown_actor_from_a_live_and_a_dead_one():
    handle = plain_class().remote()
    assert private.is_dead(handle) is None
    ray.get(handle.add.remote(1))
    assert private.is_dead(handle) is False
    ray.kill(handle)
    wait_until(lambda: private.is_dead(handle))


def test_a_handle_shows_a_restart_while_it_lasts():
    handle = plain_class().options(max_restarts=1).remote()
    ray.get(handle.add.remote(1))
    assert not private.is_restarting(handle)
    ray.kill(handle, no_restart=False)
    wait_until(lambda: private.is_restarting(handle))
    wait_until(lambda: not private.is_restarting(handle))


async def test_an_actors_placement_group_is_found_if_it_has_one(plain):
    group = ray.util.placement_group([{"CPU": 1}])
    placed = plain_class().options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
    assert await asyncio.gather(plain.add.remote(1), placed.add.remote(1)) == [8, 8]
    assert (await private.placement_group(plain), (await private.placement_group(placed)).id) == (None, group.id)
    ray.util.remove_placement_group(group)


async def test_rays_actor_table_tells_an_unknown_actor_from_a_live_and_a_dead_one(plain):
    mortal = plain_class().remote()
    await mortal.__ray_ready__.remote()
    assert await private.is_recorded_dead(private.actor_id(mortal)) is False
    ray.kill(mortal)
    while not await private.is_recorded_dead(private.actor_id(mortal)):
        await asyncio.sleep(0.01)
    assert await private.is_recorded_dead("1" * len(private.actor_id(plain))) is None


async def test_a_dead_actors_last_worker_is_found_and_seen_to_end(plain):
    mortal = plain_class().remote()
    expected = await mortal.__ray_call__.remote(lambda _: ray.get_runtime_context().get_worker_id())
    assert private.is_worker_alive(bytes.fromhex(expected))
    ray.kill(mortal)
    while not await private.is_recorded_dead(private.actor_id(mortal)):
        await asyncio.sleep(0.01)
    assert (await private.latest_worker(private.actor_id(mortal))).hex() == expected
    wait_until(lambda: not private.is_worker_alive(bytes.fromhex(expected)))
    assert await private.latest_worker("1" * len(private.actor_id(plain))) == b""


def test_what_is_put_for_the_job_is_kept_under_the_prefix_of_its_functions(plain):
    private.put_for_job("name", b"value")
    assert (private.get_for_job("name"), private.get_for_job("other")) == (b"value", None)
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    expected = make_function_table_key(b"RemoteFunction", job, b"asyncdag:name")
    assert private._job_key("name", None) == private._job_key("name", private.actor_id(plain)) == expected


def test_the_loop_of_a_concurrency_group_is_found_from_the_constructor():
    @ray.remote(concurrency_groups={"named": 1})
    class Grouped:
        def __init__(self):
            self.found = private.group_loop("named")

        async def runs_there(self):
            return self.found is asyncio.get_running_loop()

    handle = Grouped.remote()
    assert ray.get(handle.runs_there.options(concurrency_group="named").remote())
    assert not ray.get(handle.runs_there.remote())


def test_a_handle_gives_its_methods_parameters_and_their_defaults(plain):
    left, right, *_ = private.parameters(plain, "add")
    assert (left.name, right.name, right.default) == ("left", "right", 7)
    assert private.parameters(plain, "missing") == []


def test_a_class_that_goes_by_value_is_recognised_and_can_fill_another(tmp_path):
    class Local:
        answer = 42

    class Empty:
        pass

    with (tmp_path / "pickle").open("wb") as file:
        reduce = ray.cloudpickle.Pickler(file).reducer_override
    assert private.is_class_reduction(reduce(Local))
    assert not private.is_class_reduction(reduce(lambda: None))
    assert not private.is_class_reduction(reduce(dict))
    private.fill_class(Empty, reduce(Local)[2])
    assert Empty.answer == private.class_attributes(reduce(Local)[2])["answer"] == 42


def test_a_hook_can_keep_an_unpickled_class_from_overwriting_the_local_one(monkeypatch):
    class Local:
        answer = 42

    pickled, offered = ray.cloudpickle.dumps(Local), []
    monkeypatch.setattr(private.cloudpickle, "_class_setstate", private.cloudpickle._class_setstate)
    private.intercept_fill_class(lambda cls, attributes: offered.append(attributes["answer"]) or len(offered) == 1)
    Local.answer = 0
    assert [ray.cloudpickle.loads(pickled).answer, ray.cloudpickle.loads(ray.cloudpickle.dumps(Local)).answer] == [0, 0]
    assert (ray.cloudpickle.loads(pickled).answer, offered) == (42, [42, 0, 42])


def test_an_importable_function_goes_by_name_and_a_lambda_does_not():
    assert private.goes_by_name(inspect.unwrap)
    assert not private.goes_by_name(lambda: None)


def test_what_can_be_imported_can_still_go_by_value(tmp_path):
    with (tmp_path / "pickle").open("wb") as file:
        make, arguments, *_ = private.function_by_value(ray.cloudpickle.Pickler(file), inspect.unwrap)
    assert make(*arguments).__code__ is inspect.unwrap.__code__
    assert private.is_class_reduction(private.class_by_value(Worker))
    make, arguments = private.module_by_value(stat)
    assert make(*arguments).S_IFDIR == stat.S_IFDIR
    make, arguments = private.type_variable_by_value(variable := typing.TypeVar("variable"))
    assert make(*arguments) is variable


def test_a_functions_fields_can_be_changed_before_it_is_filled(tmp_path):
    def sample(default=1, *, keyword=2):
        return default, keyword, stat, tmp_path

    with (tmp_path / "pickle").open("wb") as file:
        make, arguments, state, *_ = private.function_by_value(ray.cloudpickle.Pickler(file), sample)
    fields = private.function_fields(state)
    assert fields["__globals__"] == {"stat": stat}
    fields.update(__defaults__=(3,), __kwdefaults__={"keyword": 4}, __closure__=(types.CellType(6),))
    fields["__globals__"]["stat"] = 5
    private.fill_function(copy := make(*arguments), state)
    assert copy() == (3, 4, 5, 6)


def test_a_class_is_found_by_its_id():
    made = private.make_enum((enum.Enum,), "Side", "Coin.Side", "coins", "an id", {"HEADS": 1})
    assert (made.__module__, made.__qualname__, made.HEADS.value) == ("coins", "Coin.Side", 1)
    assert private.class_id(made) == "an id"
    assert private.class_with_id("an id") is private.make_enum((enum.Enum,), "Side", "", "", "an id", {}) is made
    assert private.class_with_id("no id") is None


def test_a_dag_node_gives_its_actor_only_if_that_has_been_started(plain):
    assert private.actor_id(private.bound_actor(plain.add.bind(1))) == private.actor_id(plain)
    assert private.bound_actor(plain_class().bind().add.bind(1)) is None


def test_a_tasks_dag_node_gives_the_undecorated_function():
    assert private.bound_function(ray.remote(lambda x: 2 * x).options(num_cpus=0).bind(1))(4) == 8


def test_an_actors_dag_nodes_are_numbered_in_the_order_of_binding(plain):
    first, second = plain.add.bind(1), plain.add.bind(2)
    assert private.bind_index(first) < private.bind_index(second)


def test_an_attribute_of_a_dags_input_is_told_from_an_item():
    with InputNode() as inputs:
        assert private.selects_attribute(inputs.name)
        assert not private.selects_attribute(inputs["key"])
