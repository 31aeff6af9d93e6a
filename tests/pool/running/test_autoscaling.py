"""The decisions are simulated in ../test_router_and_scaler.py. These tests show that they are acted on."""

import asyncio
import functools
import itertools
import logging

import pytest
from support import crash, start

import asyncdag
from asyncdag._pool import scaler

from .actors import Model, eventually, in_lanes, states


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    for name, value in [("_QUIET_SECONDS", 1.5), ("_STEP_SECONDS", 0.3), ("_STARTS", 0)]:
        monkeypatch.setattr(scaler, name, value)


async def test_the_size_follows_the_load_of_all_callers_up_and_down(witness, key):
    pool = asyncdag.pool([Model.remote("first")])
    replicas, sizes = asyncdag.replicas(pool), []

    async def work(self, gate):
        await witness.hold((key, gate))

    async def has_size(size):
        found = await states(replicas)
        sizes.append(len(replicas))  # after the wait, in which it may change
        return found == ["ready"] * size

    async with replicas.autoscale(lambda: Model.remote("more"), minimum=1, maximum=3, target_in_flight=4):
        lasting = start(witness.apply(in_lanes, functools.partial(pool.run, work, "long"), 7, 7))
        await eventually(lambda: has_size(2))
        burst = asyncio.gather(*[pool.run(work, "short") for _ in range(30)])
        await eventually(lambda: has_size(3))
        await witness.open((key, "short"))
        await burst
        await eventually(lambda: has_size(2))
        await witness.open((key, "long"))
        await lasting
        await eventually(lambda: has_size(1))
    assert [size for size, _ in itertools.groupby([1, *sizes])] == [1, 2, 3, 2, 1]


async def test_a_replica_whose_restart_failed_is_replaced(tmp_path):
    marker = tmp_path / "broken"
    victim = Model.options(max_restarts=1).remote("victim", marker=str(marker))
    pool = asyncdag.pool([victim])
    replicas = asyncdag.replicas(pool)
    async with replicas.autoscale(lambda: Model.remote("new"), minimum=1, maximum=2, target_in_flight=4):
        assert await pool.whoami() == "victim"
        marker.touch()
        await crash(victim, restart=True)
        await eventually(lambda: victim not in list(replicas))
        assert await pool.whoami.broadcast() == ["new"]


async def test_a_factory_that_fails_is_logged_and_tried_again(models, caplog):
    tries = iter([lambda: 1 / 0, lambda: Model.remote("second")])
    replicas = asyncdag.replicas(asyncdag.pool(models[:1]))
    scale = replicas.autoscale
    with caplog.at_level(logging.ERROR, "asyncdag"):
        async with scale(lambda: next(tries)(), minimum=2, maximum=2, target_in_flight=1):
            with pytest.raises(RuntimeError, match="autoscaler already"):
                await scale(lambda: None, maximum=2, target_in_flight=1).__aenter__()

            async def has_two():
                return await states(replicas) == ["ready"] * 2

            await eventually(has_two)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    assert len(replicas) == 2
