"""A signal handler raises on the caller's thread, at every point where one can. The loop then runs on, as in a REPL."""

import asyncio
import contextlib
import functools
import itertools
import sys

import pytest
import uvloop

from asyncdag._transport.segments import Segment

from .injecting import Injector, runs_signal_handlers
from .workloads import LARGE, PLACES, Direct, Joined, Streamed, Workload, ends

WORKLOADS = {
    "small": Workload,
    "direct": Direct,
    "reused segments": functools.partial(Workload, LARGE),
    "new segments": functools.partial(Workload, LARGE),
    "socket": functools.partial(Workload, LARGE),
    "several inputs": functools.partial(Joined, LARGE),
    "stream": Streamed,
    "retries": functools.partial(Workload, retries=1),
}


class Alarm(TimeoutError):
    """What a handler of SIGALRM might raise. Unlike `KeyboardInterrupt`, it does not stop the loop."""


class Objection(ValueError):
    """The type of exception that bytes which cannot be read also cause."""


def interrupt_a_call(loop, workload, injector, meeting):
    bystander = loop.create_task(workload.call(meeting))
    loop.run_until_complete(workload.call())  # the bystander, which went first, is now on its way
    hit = loop.create_task(workload.call())
    waiting = loop.create_task(ends(hit, "the call that was hit"))
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(injector)
        try:
            loop.run_until_complete(waiting)
        finally:
            sys.setprofile(None)
    loop.run_until_complete(waiting)
    if (error := hit.exception()) is not None:
        assert injector.place is not None
        assert "interrupted" in str(error), repr(error)
    loop.run_until_complete(check_later_calls(workload, bystander, meeting))


async def check_later_calls(workload, bystander, meeting):
    (await ends(asyncio.create_task(workload.call(meeting)), "a later call")).result()
    (await ends(bystander, "the bystander")).result()
    assert workload.free_places() == PLACES


# An interrupt between `open` and its `with` leaves the file to its finaliser, which closes it and warns.
@pytest.mark.filterwarnings("ignore:unclosed file <_io.FileIO:ResourceWarning")
@pytest.mark.parametrize(
    ("name", "error", "new_loop"),
    [
        *[(name, KeyboardInterrupt, asyncio.SelectorEventLoop) for name in WORKLOADS],
        *[(name, Alarm, uvloop.Loop) for name in WORKLOADS],
        ("small", Objection, uvloop.Loop),
        ("small", KeyboardInterrupt, uvloop.Loop),
        ("reused segments", KeyboardInterrupt, uvloop.Loop),
    ],
)
def test_an_interrupt_at_any_step_harms_only_the_call_that_it_hits(name, error, new_loop, monkeypatch):
    if name == "socket":
        monkeypatch.setenv("ASYNCDAG_SHM_BYTES", "0")
    elif name == "new segments":  # as after a fork, none is used twice
        monkeypatch.setattr(Segment, "is_retired", lambda segment: True)
    workload = WORKLOADS[name]()
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(workload.start())
        for step in itertools.count():
            injector = Injector(error, step, runs_signal_handlers)
            with injector.blamed():
                interrupt_a_call(runner.get_loop(), workload, injector, meeting=step)
            if injector.place is None:
                break
    assert step > 30, "the interrupts did not reach the library"


def test_an_interrupted_copy_leaves_later_values_with_their_own_calls(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    workload = Direct(2**20)
    with asyncio.Runner() as runner:
        runner.run(workload.mirror.echo(0))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Segment, "write", interrupt)
            runner.run(workload.call())
        for value in [workload.new_value() for _ in range(3)]:
            assert (runner.run(workload.mirror.echo(value)) == value).all()
