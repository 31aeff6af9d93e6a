"""Under faults, a random program gives what it gives on plain objects, or an error that a fault explains.

`MEANING_SEEDS=1000-4999` runs those seeds in place of the quick form's, and `MEANING_SEEDS=17` runs one. A seed fixes
the program and its faults, but not their timing, so a failure may take several runs to come back.
"""

import collections
import os

import pytest

from .programs import Writer
from .trials import Cast, run_trial
from .verdicts import complaints

CHOSEN = os.environ.get("MEANING_SEEDS")
QUICK = {("local", False): 80, ("local", True): 90, ("ray", False): 30, ("ray", True): 2}
"""How many seeds run, by backend and by whether actors die. On Ray, each death takes seconds."""
MOST_FAILURES = 3

pytestmark = [pytest.mark.timeout(0)] if CHOSEN else []


def seeds(backend, deaths):
    if not CHOSEN:
        return range(QUICK[backend, deaths])
    first, _, last = CHOSEN.partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.mark.parametrize("deaths", [False, True], ids=["without deaths", "with deaths"])
async def test_a_random_program_gives_the_plain_value_or_an_error_that_a_fault_explains(backend, deaths):
    cast, failures, endings = Cast(), [], collections.Counter()
    for seed in seeds(backend, deaths):
        program = Writer(seed, deaths=deaths).program()
        for awaits in (False, True):
            heading = f"As a {'graph that awaits' if awaits else 'fixed graph'}, {program}"
            try:
                reports = await run_trial(cast, program, awaits=awaits)
            except Exception as error:
                error.add_note(heading)
                raise
            endings.update(type(report.outcome.error).__name__ for report in reports)
            if found := [complaint for report in reports for complaint in complaints(report)]:
                failures.append("\n".join([heading, *found]))
        if len(failures) >= MOST_FAILURES:
            break
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    if endings.total() > 100:
        assert endings["NoneType"] > endings.total() / 2, f"too few executions gave a value to compare: {endings}"
