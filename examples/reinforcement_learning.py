"""Learn to balance a pole: a pool of samplers plays episodes, and a mesh of learners improves the policy from them."""

import argparse
import asyncio
import dataclasses
import os

import gymnasium
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

import asyncdag

TASK = "CartPole-v1"
OBSERVATIONS, HIDDEN, ACTIONS = 4, 32, 2
EPISODES = 24  # in each round
DISCOUNT = 0.99


@dataclasses.dataclass
class Episode:
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    version: int  # of the weights that played it
    pid: int  # of the sampler that played it


class Sampler(asyncdag.Actor, max_restarts=-1):
    """Plays episodes. It runs the policy in NumPy, so that it starts and restarts without importing torch."""

    def __init__(self, weights):
        self.environment = gymnasium.make(TASK)
        self.load(0, weights)

    def load(self, version, weights):
        self.version, self.weights = version, weights

    def play(self, seed):
        """The seed and the weights decide the episode, so any sampler can play it, or play it again."""
        first, first_bias, second, second_bias = self.weights
        random = np.random.default_rng(seed)
        observation, _ = self.environment.reset(seed=int(random.integers(2**32)))
        steps, is_over = [], False
        while not is_over:
            logits = second @ np.tanh(first @ observation + first_bias) + second_bias
            action = int(np.argmax(logits + random.gumbel(size=ACTIONS)))  # a draw from the softmax of the logits
            following, reward, terminated, truncated, _ = self.environment.step(action)
            steps.append((observation, action, reward))
            observation, is_over = following, terminated or truncated
        return Episode(*map(np.array, zip(*steps, strict=True)), self.version, os.getpid())


class Learner(asyncdag.Actor):
    """One rank of the mesh. It takes a step of REINFORCE on its share of each round's episodes."""

    def __init__(self, seed, rate=0.02):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(OBSERVATIONS, HIDDEN), torch.nn.Tanh(), torch.nn.Linear(HIDDEN, ACTIONS)
        self.policy = DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=rate)

    def weights(self):
        return [parameter.detach().numpy().copy() for parameter in self.policy.parameters()]

    def learn(self, episodes):
        observations = torch.from_numpy(np.concatenate([episode.observations for episode in episodes]))
        actions = torch.from_numpy(np.concatenate([episode.actions for episode in episodes]))
        returns = torch.from_numpy(np.concatenate([discounted(episode.rewards) for episode in episodes]))
        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
        log_probabilities = torch.distributions.Categorical(logits=self.policy(observations)).log_prob(actions)
        self.optimizer.zero_grad()
        (-log_probabilities * advantages).mean().backward()  # The ranks average their gradients here.
        self.optimizer.step()
        return self.weights()


def discounted(rewards):
    """Return, for each step, the discounted sum of the rewards from that step on."""
    discounts = DISCOUNT ** np.arange(len(rewards))
    return np.cumsum((rewards * discounts)[::-1])[::-1] / discounts


async def train(learners, samplers, ranks, rounds, seed):
    """Yield the episodes of each round, once the samplers have the weights that were learnt from those episodes."""
    # With retries, an episode whose sampler dies is played again.
    async with asyncdag.compile(lambda seed: samplers.play.bind(seed), retries=3) as play:
        for version in range(1, rounds + 1):
            episodes = await asyncio.gather(*[play.execute((seed, version, index)) for index in range(EPISODES)])
            shares = [episodes[rank::ranks] for rank in range(ranks)]
            weights, *_ = await learners.learn(asyncdag.scatter(shares))
            # A sampler that restarts has the initial weights again. Since this broadcast is sticky, the pool gives
            # that sampler these weights before any episode. It does the same for a sampler that is added.
            await samplers.load.options(sticky=True).broadcast(version, weights)
            yield episodes


async def main(ranks, samplers, rounds, seed):
    async with asyncdag.mesh(Learner, ranks, process_group="gloo").remote(seed) as learners:
        initial, *_ = await learners.weights()
        async with asyncdag.pool(Sampler.remote(initial) for _ in range(samplers)) as pool:
            async for episodes in train(learners, pool, ranks, rounds, seed):
                reward = np.mean([episode.rewards.sum() for episode in episodes])
                versions = sorted({episode.version for episode in episodes})
                pids = sorted({episode.pid for episode in episodes})
                print(f"mean reward {reward:5.1f} with weights {versions}, from processes {pids}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 3, 4, 6, 8], help="they share the episodes")
    parser.add_argument("--samplers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    asyncdag.run(main(**vars(parser.parse_args())))
