"""Train one model on several ranks with torch's DistributedDataParallel, and compare it with one process's."""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel

import asyncdag

BATCH, FEATURES = 48, 16


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def descend(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()  # on a mesh, this is where the ranks average their gradients
    optimizer.step()
    return loss.item()


class Trainer(asyncdag.Actor):
    def __init__(self, rate):
        self.model = DistributedDataParallel(make_model())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=rate, momentum=0.9)

    def step(self, inputs, targets):
        return descend(self.model, self.optimizer, inputs, targets)

    def weights(self):
        return self.model.module.state_dict()


def batches(count):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        inputs = torch.randn(BATCH, FEATURES, generator=generator)
        yield inputs, inputs[:, :1].sin() + inputs[:, 1:2]


async def main(ranks, steps, rate=0.03):
    async with asyncdag.mesh(Trainer, ranks, process_group="gloo").remote(rate) as trainers:
        for number, (inputs, targets) in enumerate(batches(steps), 1):
            losses = await trainers.step(asyncdag.scatter(inputs.chunk(ranks)), asyncdag.scatter(targets.chunk(ranks)))
            if number in (1, steps):
                print(f"step {number}: loss {sum(losses) / ranks:.4f}")
        weights = await trainers.weights()

    alone = make_model()
    optimizer = torch.optim.SGD(alone.parameters(), lr=rate, momentum=0.9)
    for inputs, targets in batches(steps):
        descend(alone, optimizer, inputs, targets)
    gap = max((own[name] - value).abs().max() for own in weights for name, value in alone.state_dict().items())
    print(f"largest difference from one process's weights: {gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ranks", type=int, default=2, choices=[1, 2, 3, 4, 6, 8], help="they share each batch equally"
    )
    parser.add_argument("--steps", type=int, default=100)
    asyncdag.run(main(**vars(parser.parse_args())))
