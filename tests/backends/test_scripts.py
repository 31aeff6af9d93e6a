"""Whole programs, each with an embedded Ray of its own."""

import json
import os
import pathlib
import signal

import psutil
import pytest

from .watching import wait_until

LEFT = {f"left-{actor}-{group}" for actor in ("first", "second") for group in (None, "io")}


def lifespans_left(folder):
    return {path.name for path in folder.glob("left-*")}


def test_importing_imports_no_ray_and_starts_nothing(launch):
    assert json.loads(launch("importing.py").finish()) == {"ray": [], "threads": [], "children": [], "sockets": []}


@pytest.mark.parametrize("how", ["run", "plain"])
def test_a_script_leaves_its_lifespans_and_exits_quietly(launch, tmp_path, how):
    program = launch("serving.py", how)
    program.expect("ready")
    assert program.finish() == ""
    assert program.stderr == ""
    assert lifespans_left(tmp_path) == LEFT
    wait_until(lambda: not program.survivors(), seconds=10)


def test_ctrl_c_leaves_the_lifespans_and_no_process(launch, tmp_path):
    program = launch("serving.py", "run")
    program.expect("ready")
    os.killpg(program.process.pid, signal.SIGINT)  # as a terminal does
    wait_until(lambda: program.process.poll() is not None and not program.survivors(), seconds=10)
    assert program.stderr.endswith("KeyboardInterrupt\n")
    for noise in ("Task was destroyed", "never retrieved", "never awaited", "Exception ignored"):
        assert noise not in program.stderr
    assert lifespans_left(tmp_path) == LEFT


def test_init_leaves_the_programs_sigterm_handler_in_place(launch):
    program = launch("terminating.py")
    assert program.finish() == "drained\n"
    assert program.stderr == ""


def test_kill_9_leaves_no_process_and_no_shared_memory(launch):
    shm = pathlib.Path("/dev/shm")
    program = launch("serving.py", "run")
    program.expect("ready")
    mapped = {m.path for p in [psutil.Process(program.process.pid), *program.family] for m in p.memory_maps()}
    assert any("memfd:asyncdag" in path for path in mapped)
    program.process.kill()
    wait_until(lambda: not program.survivors(), seconds=10)
    assert not mapped & {str(path) for path in shm.iterdir()}


def test_init_works_from_a_thread_that_exits_and_again_after_shutdown(launch):
    program = launch("restarting.py")
    assert program.finish().splitlines() == ["after the thread", "after shutdown"]
    assert program.stderr == ""
