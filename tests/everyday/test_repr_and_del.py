"""An actor's `__repr__` and `__del__`."""

import asyncio
import contextlib
import os
import pathlib
import tempfile
import threading

import pytest

import asyncdag


class Diarist(asyncdag.Actor, concurrency_groups={"side": 1}):
    def __init__(self, path):
        self.path = path
        self.thread = threading.get_ident()
        self.events = []

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        for _ in range(100 if group else 0):
            await asyncio.sleep(0)
        self.events.append("left")

    async def hold_on(self):
        self.task = asyncio.create_task(self._wait())

    async def _wait(self):
        await asyncio.Event().wait()

    def __del__(self):
        with open(self.path, "a") as file:
            print(*self.events, threading.get_ident() == self.thread, file=file)


async def test_del_runs_once_after_the_lifespans_on_the_thread_of_init(tmp_path):
    async with Diarist.remote(tmp_path / "diary") as diarist:
        await diarist.hold_on()
    assert (tmp_path / "diary").read_text() == "left left True\n"


async def test_del_runs_when_the_last_handle_is_dropped(tmp_path):
    os.mkfifo(pipe := tmp_path / "diary")
    await Diarist.remote(pipe).hold_on()
    assert await asyncio.to_thread(pipe.read_text) == "left left True\n"


async def test_what_an_actor_holds_is_freed_when_it_stops(tmp_path):
    class Folder:
        def __init__(self):
            self.path = tempfile.mkdtemp(dir=tmp_path)

        def __del__(self):
            os.rmdir(self.path)

    class Tenant(asyncdag.Actor):
        def __init__(self):
            self.folder = Folder()

        def path(self):
            return pathlib.Path(self.folder.path)

    async with Tenant.remote() as tenant:
        assert (path := await tenant.path()).exists()
    assert not path.exists()


@pytest.mark.parametrize(("text", "label"), [("Shard(\n  3)", "Shard( 3)"), (None, "Shard"), ("\udce9", r"\udce9")])
async def test_rays_logs_name_an_actor_by_its_repr_if_that_works(on_ray, text, label):
    class Shard(asyncdag.Actor):
        def __repr__(self):
            return text

        def log(self):
            return pathlib.Path("/proc/self/fd/1").read_text()

    names = [line for line in (await Shard.remote().log()).splitlines() if line.startswith(":actor_name:")]
    assert names[-1] == f":actor_name:{label}"
