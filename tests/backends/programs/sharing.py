"""Uses a detached actor, which another run of this script may have made. It joins `RAY_ADDRESS`."""

import concurrent.futures
import copy
import dataclasses
import multiprocessing
import pickle
import sys

import asyncdag

RUN = sys.argv[1]


@dataclasses.dataclass
class Config:
    rate: float
    run = RUN


def run_of(config):
    return config.run, config


class Store(asyncdag.Actor, num_cpus=0):
    def __init__(self):
        self.configs = [Config(0)]

    def save(self, config):
        self.configs.append(config)
        return [pickle.dumps(each) for each in self.configs]

    def runs(self):
        return [each.run for each in copy.deepcopy(self.configs)]

    def load(self, pickled):
        return pickle.loads(pickled).run

    def runs_in_a_child(self):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as children:
            results = list(children.map(run_of, self.configs))
        assert [config for _, config in results] == self.configs
        return [run for run, _ in results]


async def main():
    store = Store.options(name="store", lifetime="detached", get_if_exists=True).remote()
    saved = [pickle.loads(each) for each in await store.save(Config(1))]
    assert all(type(config) is Config for config in saved)
    print(*[config.rate for config in saved])
    print(*await store.runs())
    print(*await store.runs_in_a_child())
    print(await store.load(pickle.dumps(Config(2))))


asyncdag.run(main())
