"""On the local backend, where no process ends, nothing of a stopped mesh is kept."""

import asyncio
import gc
import weakref

import pytest

import asyncdag

from .actors import Rank, eventually


@pytest.mark.parametrize("ending", ["stop", "kill"])
async def test_the_ranks_of_a_mesh_that_has_ended_are_freed(backend, ending):
    if backend != "local":
        pytest.skip("is about the local backend")
    loops = weakref.WeakSet()

    class Watched(Rank):
        def enrol(self):
            loops.add(asyncio.get_running_loop())

    mesh = asyncdag.mesh(Watched, 2).remote()
    await mesh.enrol()
    assert len(loops) == 2
    await asyncdag.stop(mesh) if ending == "stop" else asyncdag.kill(mesh)
    del mesh
    await eventually(lambda: gc.collect() >= 0 and not loops)
