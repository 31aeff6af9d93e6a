"""The protocol under seeded schedules and faults. To try more seeds, set ASYNCDAG_SIMULATION_SEEDS."""

import collections
import os

from .scenarios import Scenario

SEEDS = range(int(os.environ.get("ASYNCDAG_SIMULATION_SEEDS", "150")))


def test_every_execution_ends_rightly_and_leaves_nothing_behind():
    outcomes = collections.Counter()
    for seed in SEEDS:
        try:
            outcomes += Scenario(seed).run()
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert outcomes.keys() == {"right", "cancelled", "closed", "Flaky", "ActorDiedError", "LinkLostError"}


def test_a_seed_always_gives_the_same_run():
    def times_of_messages(seed):
        scenario, times = Scenario(seed), []
        scenario.world.watchers.append(lambda link, message: times.append((link.hub.loop.time(), type(message))))
        scenario.run()
        return times

    assert all(times_of_messages(seed) == times_of_messages(seed) for seed in range(10))
