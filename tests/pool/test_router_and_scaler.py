"""The router and the scaler, on simulated replicas and a simulated clock."""

import collections
import enum
import heapq
import itertools
import random
import subprocess
import sys

import pytest

from asyncdag._engine.recovery import RetryPolicy
from asyncdag._plan.keys import digest
from asyncdag._pool.router import DEAD, DOWN, Candidate, Router
from asyncdag._pool.scaler import Scaler
from asyncdag._runtime.pace import Pace

SEEDS = range(5)


class Replica(Candidate):
    """It serves one call at a time, unless it fails, which it does at once."""

    def __init__(self, number, seconds=0.01, errors=0.0):
        super().__init__(digest(f"replica {number}"))
        self.seconds, self.errors = seconds, errors
        self.busy = self.handicap = 0
        self.free_at = 0.0

    def load(self):
        return self.busy + self.handicap


class World:
    def __init__(self, replicas, seed):
        self.replicas, self.random, self.now = replicas, random.Random(seed), 0.0
        self.router, self.pace = Router(replicas, lambda: self.now), Pace()

    def run(self, requests, lanes):
        """Return each request's replica, whether it failed, and how long it took."""
        running, done, order = [], [], itertools.count()
        while len(done) < requests:
            while len(running) < lanes and len(running) + len(done) < requests:
                replica = self.router.choose()
                replica.busy += 1
                if failed := self.random.random() < replica.errors:
                    end = self.now + 0.0001
                else:
                    end = replica.free_at = max(self.now, replica.free_at) + replica.seconds * self.random.uniform(
                        0.7, 1.3
                    )
                heapq.heappush(running, (end, next(order), self.now, replica, failed))
            self.now, _, began, replica, failed = heapq.heappop(running)
            replica.busy -= 1
            if failed:
                self.router.failed(replica)
            else:
                self.router.succeeded(replica)
                self.router.note_slowness(replica, self.pace.compare(self.now - began))
            done.append((replica, failed, self.now - began))
        return done

    def shares(self, requests, lanes):
        counts = collections.Counter(replica for replica, _, _ in self.run(requests, lanes))
        return [counts[replica] / requests for replica in self.replicas]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lanes", [1, 8, 64])
@pytest.mark.parametrize("warm", [0, 500])
@pytest.mark.parametrize(("size", "broken"), [(2, 1), (3, 1), (3, 2), (20, 3)])
def test_broken_replicas_fail_few_requests_and_get_their_share_back(seed, lanes, warm, size, broken):
    world = World([Replica(number) for number in range(size)], seed)
    world.run(warm, lanes)
    for replica in world.replicas[:broken]:
        replica.errors = 1
    assert sum(failed for _, failed, _ in world.run(1500, lanes)) < 100 * broken
    assert [replica.failing for replica in world.replicas] == [True] * broken + [False] * (size - broken)
    for replica in world.replicas:
        replica.errors = 0
    world.run(1000, lanes)
    assert min(world.shares(1000, lanes)) > 0.6 / size


@pytest.mark.parametrize("seed", SEEDS)
def test_a_replica_that_fails_half_of_its_calls_gets_little(seed):
    world = World([Replica(0, errors=0.5), Replica(1, errors=0.01), Replica(2, errors=0.01)], seed)
    assert world.shares(5000, 8)[0] < 0.15


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("errors", [0.02, 0.1, 0.3, 0.5, 0.9, 1])
@pytest.mark.parametrize("size", [2, 4])
def test_errors_that_hit_all_alike_shut_none_out(seed, errors, size):
    world = World([Replica(number) for number in range(size)], seed)
    world.run(300, 1)
    for replica in world.replicas:
        replica.errors = errors
    assert min(world.shares(3000, 1)) > 0.95 / size


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_a_slow_replica_stays_out_of_the_99th_percentile_until_it_recovers(seed, lanes):
    world = World([Replica(0, 0.1), *map(Replica, (1, 2, 3))], seed)
    world.run(100, lanes)
    times = sorted(seconds for _, _, seconds in world.run(2000, lanes))
    assert times[1979] < 0.04
    world.replicas[0].seconds = 0.01
    world.run(500, lanes)
    assert world.shares(1000, lanes)[0] > 0.2


@pytest.mark.parametrize("size", [2, 3, 7])
@pytest.mark.parametrize("pause", [0.05, 0.5, 5])
def test_one_pause_of_the_caller_makes_no_new_replica_slow(size, pause):
    for before in range(12 * size):
        world = World([Replica(number, 0.0002) for number in range(size)], 0)
        world.run(before, 1)
        for seconds, requests in [(pause, 1), (0.0002, 20 * size)]:
            for replica in world.replicas:
                replica.seconds = seconds
            shares = world.shares(requests, 1)
        assert shares == [1 / size] * size, before


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slow_replica_still_helps_when_the_rest_are_swamped(seed):
    world = World([Replica(0, 0.05), Replica(1)], seed)
    assert 0.1 < world.shares(3000, 64)[0] < 0.25


def test_a_choice_looks_at_few_replicas_and_finds_the_only_one_that_serves():
    replicas, looks = [Replica(number) for number in range(64)], []
    router = Router(replicas, lambda: 0.0)
    for replica in replicas:
        replica.busy, replica.load = 1, lambda replica=replica: looks.append(replica) or Replica.load(replica)
    router.choose()
    assert len(looks) == 8
    for replica in replicas:
        replica.handicap = DEAD
    replicas[20].handicap, replicas[40].handicap = DOWN, 0
    assert {router.choose() for _ in range(64)} == {replicas[40]}


def test_a_retry_avoids_the_replica_that_it_leaves_if_it_has_somewhere_to_go():
    first, second = Replica(0), Replica(1)
    router = Router([first, second], lambda: 0.0)
    first.busy = 5
    assert router.choose() is second
    assert router.choose({second}) is first
    first.handicap = DOWN
    assert router.choose({second}) is second


@pytest.mark.parametrize("size", [2, 5, 16])
def test_keys_spread_evenly_and_a_new_replica_takes_only_its_share(size):
    replicas, keys = [Replica(number) for number in range(size + 1)], [digest(number) for number in range(4000)]
    router = Router(replicas[:-1], lambda: 0.0)
    before = [router.choose(key=key) for key in keys]
    router.set_members(replicas)
    replicas[0].handicap = DOWN  # it is only restarting
    after = [router.choose(key=key) for key in keys]
    assert all(now in (then, replicas[-1]) for then, now in zip(before, after, strict=True))
    assert all(0.8 < after.count(replica) * (size + 1) / len(keys) < 1.2 for replica in replicas)


def test_a_keys_digest_is_the_same_in_another_process_and_differs_between_keys():
    keys = "['a', b'a', 1, 1.5, -1, 2**80, (), ('a',), ('a', 'b'), ('ab',), (('a',), 'b'), (None,), '\\ud800']"
    code = f"from asyncdag._plan.keys import digest; print([digest(key) for key in {keys}])"
    here = [digest(key) for key in eval(keys)]
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == f"{here}\n"
    assert len({*here, digest(enum.Enum("Colour", "red").red)}) == len(here) + 1


def scale(load_at, seconds, seed, noise, start_seconds=2):
    """Return the size at each second."""
    scaler, generator, sizes, size = Scaler(1, 8, 4), random.Random(seed), [], 1
    scaler.start_seconds = start_seconds
    for tick in range(4 * seconds):
        load = load_at(tick / 4)
        size = scaler.decide(tick / 4, max(0, generator.gauss(load, noise * load**0.5)), size)
        sizes.append(size)
    return sizes[::4]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_size_follows_steps_quickly_up_and_slowly_down(seed):
    sizes = scale(lambda now: [2, 22, 100, 10, 0][int(now // 40)], 200, seed, noise=0.1)
    assert [sizes[at] for at in (39, 42, 79, 81, 124, 159, 199)] == [1, sizes[79], sizes[79], 8, 8, 3, 1]
    assert sizes[79] in (5, 6)
    assert [size for size, _ in itertools.groupby(sizes[82:])] == [8, 7, 6, 5, 4, 3, 2, 1]
    assert sizes[:82] == sorted(sizes[:82])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("load", [3.5, 4, 8, 9, 15])
def test_a_noisy_load_does_not_make_it_flap(seed, load):
    sizes = scale(lambda now: load, 3600, seed, noise=1)
    assert len(list(itertools.groupby(sizes[600:]))) <= 12
    assert load / 4 / 1.1 <= sizes[-1] <= load / 4 + 3


def test_a_load_that_comes_in_bursts_teaches_it_to_wait():
    sizes = scale(lambda now: 16 if now % 20 < 5 else 0, 600, 0, noise=0)
    assert set(sizes[120:]) == {4}


def test_a_backoff_doubles_with_jitter_and_does_not_overflow():
    policy = RetryPolicy(retries=10**6, backoff=2)
    assert [policy.delay(spent, chance) for spent in (1, 2, 3) for chance in (0, 1)] == [1, 3, 2, 6, 4, 12]
    assert policy.delay(10**6, 0.5) < float("inf")
    assert RetryPolicy(retries=1).delay(1, 0.5) == 0
