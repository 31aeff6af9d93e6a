"""Check an autoscaled pool with sticky broadcasts and health checks, called from three processes, under faults."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import logging
import logging.handlers
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
import types

import asyncdag

from . import probes
from .pool_actors import STICKY_METHODS, Caller, Ledger, RemoteCaller, Replica, is_alive

HANG_SECONDS = 120
SICK_SECONDS = 9
"""The least time after which the autoscaler may kill a sick replica: three checks, and 5 s in which to stop."""


class PoolChaos:
    """A series of episodes, each with one fault. Calls without retries may fail only in an episode that harms them."""

    def __init__(self, seed, maximum, folder):
        self.seed, self.maximum, self.folder = seed, maximum, folder
        self.figures, self.violations = collections.Counter(), []
        self._random, self._ledger = random.Random(seed), Ledger(folder)
        self._ledger.write("begun")
        self._episodes, self._versions = itertools.count(), itertools.count(1)

    async def run(self, cycles):
        self.pool = asyncdag.pool([Replica.remote(self.folder)])
        self.replicas = asyncdag.replicas(self.pool)
        self.others = [RemoteCaller.remote(name, self.folder, self.pool) for name in "ab"]
        self.callers = [Caller("maker", self.folder, self.pool), *self.others]
        await asyncio.gather(self.pool.health(), *[other.stamp(f"start/{n}") for n, other in enumerate(self.others)])
        faults = [self._restart, self._cut, self._sicken, self._kill_all]
        for _ in range(cycles):
            # Each cycle has a new autoscaler, since an old one would wait ever longer before it shrinks the pool.
            async with self.replicas.autoscale(
                lambda: Replica.remote(self.folder),
                minimum=0,
                maximum=self.maximum,
                target_in_flight=2,
                check=lambda replica: replica.health(),
            ):
                for fault in [self._go_to_zero, *self._random.sample(faults, len(faults))]:
                    try:
                        await asyncio.wait_for(fault(), HANG_SECONDS)
                    except TimeoutError:
                        states = [(row.state, row.in_flight) for row in await self.replicas.statistics()]
                        self.violations.append(f"{fault.__name__} did not end in {HANG_SECONDS} s: {states}")
                        return
        self.figures["most replicas at once"] = most = max(count for (count,) in self._ledger.read("actors"))
        if most > self.maximum:
            self.violations.append(f"{most} replicas were alive at once, and the maximum is {self.maximum}")

    async def _go_to_zero(self):
        for method in STICKY_METHODS:
            await self._broadcast(method)
        await probes.eventually(lambda: not (len(self.replicas) or self._ledger.living()), HANG_SECONDS)
        async with self._episode(is_harmful=False):
            self.figures["starts from zero"] += 1

    async def _kill_all(self):
        """Kill every replica for good while nothing is in flight. The next calls must wait for the replacements."""
        pids = self._ledger.living()
        asyncdag.kill(self.pool)
        await probes.eventually(lambda: not any(map(is_alive, pids)), HANG_SECONDS)
        async with self._episode(is_harmful=False):
            self.figures["kills of a whole pool"] += 1

    async def _restart(self):
        async with self._episode(is_harmful=True):
            victims = self._random.sample(self._ledger.living(), self._random.randint(1, self.maximum))
            for pid in victims:
                os.kill(pid, signal.SIGKILL)
            await probes.eventually(lambda: not any(map(is_alive, victims)), HANG_SECONDS)
            self.figures["restarts of a replica"] += len(victims)

    async def _cut(self):
        async with self._episode(is_harmful=True):
            for place in (None, self.others[1], self._random.choice(list(self.replicas))):
                self.figures["cut links of a pool"] += await probes.inside(place, probes.cut_links)
                await self._all_serve()

    async def _sicken(self):
        async with self._episode(is_harmful=False) as episode:
            victim, began = self._random.choice(self._ledger.living()), time.monotonic()
            self._ledger.write("sick", victim)
            await probes.eventually(lambda: victim not in self._ledger.living(), HANG_SECONDS)
            was_killed = (victim,) not in self._ledger.read("stopped")
            episode.is_harmful = was_killed and time.monotonic() - began > SICK_SECONDS
            self.figures["sick replicas replaced"] += 1

    @contextlib.asynccontextmanager
    async def _episode(self, is_harmful):
        """Call and broadcast throughout the block. The pool must be full and serving both before it and after it."""
        episode = types.SimpleNamespace(number=next(self._episodes), is_harmful=is_harmful, failures=[])
        await asyncio.gather(*[caller.begin(episode.number, self.seed, self.others[0]) for caller in self.callers])
        async with asyncio.TaskGroup() as tasks:
            await self._all_serve()  # A broadcast before this would hide a new replica that lacks the earlier ones.
            tasks.create_task(self._keep_broadcasting(episode))
            yield episode
            await self._all_serve()
            self._ledger.write("ended", episode.number)
        for counts, failures, violations in await asyncio.gather(*[caller.report() for caller in self.callers]):
            self.figures.update(counts)
            episode.failures += failures
            self.violations += violations
        self.figures["pool calls failed by a fault"] += len(episode.failures)
        if not episode.is_harmful:
            self.violations += episode.failures
        runs = collections.Counter((token, node) for token, node, _ in self._ledger.read("ran"))
        for (token, node), count in runs.items():
            number, kind, *_ = token.split("/")
            if count > 1 and number == str(episode.number) and not (episode.is_harmful and kind == "retried"):
                self.violations.append(f"{token} ran {count} times on the {node}")

    async def _all_serve(self):
        """Wait until the pool has its maximum of replicas, and each has run a call since this began."""
        start = len(self._ledger.read("ran"))

        def have_served():
            pids = {pid for _, _, pid in self._ledger.read("ran")[start:]}
            return len(pids.intersection(self._ledger.living())) >= self.maximum

        await probes.eventually(have_served, HANG_SECONDS)

    async def _keep_broadcasting(self, episode):
        choices = random.Random(f"{self.seed}/{episode.number}")
        while (episode.number,) not in self._ledger.read("ended"):
            try:
                await self._broadcast(choices.choice(STICKY_METHODS))
            except (asyncdag.ActorDiedError, asyncdag.LinkLostError) as error:
                episode.failures.append(f"a broadcast of episode {episode.number} failed: {error!r}")
            await asyncio.sleep(choices.random() * 0.3)

    async def _broadcast(self, method):
        version = next(self._versions)
        await getattr(self.pool, method).options(sticky=True).broadcast(version)
        self._ledger.write("broadcast", method, version)
        self.figures["sticky broadcasts"] += 1


def run(seed, cycles, maximum=3):
    """Run on a Ray of its own, and return the figures and the violations."""
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    logged.setLevel(logging.ERROR)
    logging.getLogger().addHandler(logged)
    with tempfile.TemporaryDirectory() as folder:
        asyncdag.init(num_cpus=4, log_to_driver=False, _temp_dir=folder)
        try:
            chaos = PoolChaos(seed, maximum, folder)
            asyncdag.run(chaos.run(cycles))
        finally:
            asyncdag.shutdown()
            logging.getLogger().removeHandler(logged)
        logs = [path.read_text() for path in pathlib.Path(folder).glob("session_latest/logs/worker-*.err")]
    texts = [*map(logged.format, logged.buffer), *(log for log in logs if "Traceback" in log)]
    return dict(sorted(chaos.figures.items())), chaos.violations + texts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.pools", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cycles", type=int, default=8, help="each goes to zero, and then has every kind of fault")
    parser.add_argument("--maximum", type=int, default=3, help="of replicas")
    figures, violations = run(**vars(parser.parse_args()))
    for name, figure in (figures | {"violations": len(violations)}).items():
        print(f"{name}: {figure}")
    for violation in violations[:20]:
        print(f"  {violation}")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
