"""What a script's own classes can do in an actor. Each program checks its own results."""

import gc
import pickle
import weakref

import pytest
import ray
from support import Worker

import asyncdag

from .conftest import PROGRAMS
from .watching import Program, wait_until


@pytest.fixture(scope="module")
def address(embedded):
    return ray.get_runtime_context().gcs_address


def test_an_actor_imports_what_the_script_imported_and_copies_what_it_made(launch, address):
    assert launch("imported_names.py", RAY_ADDRESS=address).finish() == "checked\n"


def test_so_it_does_for_a_program_that_has_no_file(address, tmp_path):
    (tmp_path / "lab.py").write_text((PROGRAMS / "lab.py").read_text())
    with Program("-c", tmp_path, (PROGRAMS / "imported_names.py").read_text(), RAY_ADDRESS=address) as program:
        assert program.finish() == "checked\n"


def test_actors_ranks_and_remote_objects_pickle_the_scripts_classes(launch, address):
    lines = launch("checkpoints.py", RAY_ADDRESS=address).finish().splitlines()
    assert {"restarted", "meshed", "rebuilt"} <= set(lines)


async def test_two_scripts_with_a_class_of_one_name_share_an_actor(launch, address):
    try:
        assert launch("sharing.py", "a", RAY_ADDRESS=address).finish().splitlines() == ["0 1", "a a", "a a", "a"]
        lines = launch("sharing.py", "b", RAY_ADDRESS=address).finish().splitlines()
        assert lines == ["0 1 1", "a a b", "a a b", "a"]
    finally:
        asyncdag.kill(asyncdag.get_actor("store"))


def test_an_actors_children_have_the_scripts_definitions(launch, address):
    program = launch("children.py", RAY_ADDRESS=address)
    program.expect("checked")
    wait_until(lambda: "The script's guarded could not be sent to this child" in program.stderr)
    print(file=program.process.stdin)
    program.finish()


def test_an_actor_saves_a_scripts_model_and_loads_its_dataset_in_children(launch, address):
    pytest.importorskip("torch")
    assert launch("training.py", RAY_ADDRESS=address).finish() == "checked\n"


async def test_having_a_name_in_a_workers_main_module_keeps_no_class_alive(embedded):
    def pickle_and_watch(self, value):
        self.kept.setdefault("classes", weakref.WeakSet()).add(type(value))
        pickle.dumps(value)

    def count(self):
        gc.collect()
        return len(self.kept["classes"])

    async with Worker.remote() as worker:
        for _ in range(300):
            await worker.run(pickle_and_watch, type("Config", (), {"__module__": "__main__"})())
        await worker.run(count)
        assert await worker.run(count) == 256
