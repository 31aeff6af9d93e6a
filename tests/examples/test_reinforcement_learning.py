import os
import runpy
import signal
import statistics
import types

import pytest

import asyncdag

from .programs import ROOT

RANKS, ROUNDS, KILLED_AFTER, SEED = 2, 20, 8, 0


@pytest.fixture
def example():
    """The example's names. As in a script, its classes reach the actors by value."""
    pytest.importorskip("torch")
    pytest.importorskip("gymnasium")
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "reinforcement_learning.py")))


async def test_the_reward_rises_and_killed_samplers_come_back_with_the_latest_weights(cluster, example):
    rounds = []
    async with asyncdag.mesh(example.Learner, RANKS, process_group="gloo").remote(SEED) as learners:
        initial, _ = await learners.weights()
        async with asyncdag.pool(example.Sampler.remote(initial) for _ in range(2)) as samplers:
            async for episodes in example.train(learners, samplers, RANKS, ROUNDS, SEED):
                rounds.append(episodes)
                if len(rounds) == KILLED_AFTER:
                    # Both die, or the survivor could play until the next broadcast, and hide a stale sampler.
                    killed = {episode.pid for episode in await samplers.play.broadcast(SEED)}
                    for pid in killed:
                        os.kill(pid, signal.SIGKILL)

    assert len(killed) == 2
    assert killed.isdisjoint(episode.pid for episode in rounds[KILLED_AFTER])
    assert [{episode.version for episode in episodes} for episodes in rounds] == [{n} for n in range(ROUNDS)]
    rewards = [statistics.mean(episode.rewards.sum() for episode in episodes) for episodes in rounds]
    assert statistics.mean(rewards[-3:]) > 3 * rewards[0], rewards
