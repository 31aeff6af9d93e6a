"""Pickles a script's classes in an actor, a restarted one, a mesh and the state actor. It joins `RAY_ADDRESS`."""

import dataclasses
import enum
import os
import pathlib
import pickle
from random import random

from lab import LOCK

import asyncdag


class Optimizer(enum.Enum):
    ADAM = "adam", 2

    def __init__(self, label, moments):
        self.moments = moments


def halve(rate):
    return rate / 2


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass
    class Data:
        path: str = "here"

    rate: float
    optimizer: Optimizer = Optimizer.ADAM
    data: Data = dataclasses.field(default_factory=Data)
    schedule: object = None


class Trainer(asyncdag.Actor, num_cpus=0):
    def __init__(self, path=None):
        self.path, self.kept = path, []
        self.config = pickle.loads(path.read_bytes()) if path and path.exists() else None

    def save(self, config):
        self.path.write_bytes(pickle.dumps(config))

    def restored(self):
        return type(self.config) is Config, self.config, self.config.optimizer.moments

    def dump_all(self, config, protocol):
        self.kept.append(config)
        return pickle.dumps([Config(halve(1), schedule=halve), *self.kept], protocol)

    def load(self, pickled):
        return pickle.loads(pickled)

    async def dump_often(self, config):
        for _ in range(2):
            yield pickle.dumps(config)

    def draw(self):
        return random()

    def exit(self):
        os._exit(1)


class Archive:
    def __init__(self):
        self.entries = []

    def add(self, config):
        with LOCK:
            self.entries.append((pickle.dumps(config), random()))

    def read(self):
        return self.entries, os.getpid()


class Unsent:
    pass


def impostor():
    class Unsent:
        pass

    return Unsent()


async def in_an_actor():
    async with Trainer.options(max_restarts=1).remote(pathlib.Path("checkpoint").absolute()) as trainer:
        config = Config(0.5, schedule=halve)
        for count, protocol in enumerate((2, 4, 5), 2):  # Each call brings another copy of `halve`.
            assert pickle.loads(await trainer.dump_all(config, protocol)) == [config] * count
        assert [pickle.loads(item) async for item in trainer.dump_often(config)] == [config] * 2
        try:
            await trainer.dump_all(impostor(), 5)
        except (AttributeError, pickle.PicklingError) as error:
            assert "local object" in str(error)
        else:
            raise AssertionError("a function's class was saved under the name of the script's")
        try:
            await trainer.load(pickle.dumps(Unsent()))
        except AttributeError as error:
            assert "'Unsent'" in str(error)
        else:
            raise AssertionError("the actor has a class that it was never sent")

        await trainer.save(Config(0.25))
        try:
            await trainer.exit()
        except asyncdag.ActorDiedError:
            assert await trainer.restored() == (True, Config(0.25), 2)
            print("restarted")


async def in_a_mesh():
    async with asyncdag.mesh(Trainer, 2).remote() as ranks:
        assert [pickle.loads(each)[1] for each in await ranks.dump_all(Config(1), 5)] == [Config(1)] * 2
        assert len(set(await ranks.draw())) == 2
    print("meshed")


async def in_the_state_actor():
    async with asyncdag.open_state() as scope:
        archive = await scope.create("archive", Archive)
        await archive.add(Config(1))
        before, pid = await archive.read()
        os.kill(pid, 9)
        await archive.add(Config(2))
        after, new_pid = await archive.read()
    assert new_pid != pid and after[:1] == before and after[0][1] != after[1][1]
    assert [pickle.loads(pickled) for pickled, _ in after] == [Config(1), Config(2)]
    print("rebuilt")


async def main():
    await in_an_actor()
    await in_a_mesh()
    await in_the_state_actor()


asyncdag.run(main())
