"""A signal handler raises on the caller's thread, at every point where one can. The loop then runs on, as in a REPL."""

import asyncio
import contextlib
import functools
import itertools
import signal
import sys

import pytest
import uvloop

import asyncdag
from asyncdag._transport.shm.segments import Segment

from .injecting import LIBRARY, Injector, runs_signal_handlers
from .workloads import HANG_SECONDS, LARGE, PLACES, Direct, Joined, Sequential, Streamed, Workload, ends

REAL_SIGNALS = 300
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


def run_interrupted(loop, coroutine, injector):
    waiting = loop.create_task(coroutine)
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(injector)
        try:
            loop.run_until_complete(waiting)
        finally:
            sys.setprofile(None)
    loop.run_until_complete(waiting)


def interrupt_a_call(loop, workload, injector, meeting):
    bystander = loop.create_task(workload.call(meeting))
    loop.run_until_complete(workload.call())  # the bystander, which went first, is now on its way
    hit = loop.create_task(workload.call())
    run_interrupted(loop, ends(hit, "the call that was hit"), injector)
    if (error := hit.exception()) is not None:
        assert injector.place is not None
        assert "interrupted" in str(error), repr(error)
    loop.run_until_complete(check_later_calls(workload, bystander, meeting))


async def check_later_calls(workload, bystander, meeting):
    (await ends(asyncio.create_task(workload.call(meeting)), "a later call")).result()
    (await ends(bystander, "the bystander")).result()
    assert workload.free_places() == PLACES


# An interrupt between `open` and its `with` leaves the file to its finaliser, which closes it and warns.
@pytest.mark.both_forms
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
    # Compiled code runs no handlers, so only the steps between its calls are left.
    assert step > (10 if asyncdag.compiled else 30), "the interrupts did not reach the library"


@pytest.mark.both_forms
@pytest.mark.parametrize(("error", "new_loop"), [(KeyboardInterrupt, asyncio.SelectorEventLoop), (Alarm, uvloop.Loop)])
def test_an_interrupt_at_any_step_leaves_a_sequential_graph_in_order(error, new_loop):
    workload = Sequential()
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(workload.start())
        loop = runner.get_loop()
        for step in itertools.count():
            injector = Injector(error, step, runs_signal_handlers)
            with injector.blamed():
                calls = [loop.create_task(workload.call()) for _ in range(PLACES)]
                run_interrupted(loop, asyncio.wait(calls, timeout=HANG_SECONDS), injector)
                errors = [call.exception() for call in calls if call.exception()]
                assert len(errors) <= 1 and all("interrupted" in str(error) for error in errors), errors
                runner.run(workload.check_order())
                assert workload.free_places() == PLACES and workload.graph._sequencer.entering.free == 1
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


@pytest.mark.both_forms
@pytest.mark.parametrize("name", ["small", "direct", "reused segments", "stream", "retries"])
def test_real_signals_harm_only_the_calls_that_they_hit(name):
    """A profile function does not see compiled code. A timer goes off in there too."""
    workload, hits, armed = WORKLOADS[name](), [], []

    def handler(number, frame):
        if armed and frame.f_code.co_filename.startswith(LIBRARY):  # asyncio's own code does not survive one
            hits.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            armed.clear()
            raise Alarm("interrupted")

    async def call_until_hit():
        armed.append(True)
        while armed:
            await workload.call()

    async def main():
        await workload.start()
        for meeting in range(REAL_SIGNALS):
            bystander = asyncio.create_task(workload.call(meeting))
            await workload.call()  # This call goes before the bystander, whose task has yet to start.
            await workload.call()  # This one follows it, so the bystander is now waiting, and no signal can hit it.
            error = (await ends(asyncio.create_task(call_until_hit()), "the call that was hit")).exception()
            assert error is None or "interrupted" in str(error), repr(error)
            await check_later_calls(workload, bystander, meeting)

    before = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        uvloop.run(main())
    except Exception as failure:
        failure.add_note(f"The last signal came in {hits[-1:]}.")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before or signal.SIG_IGN)
    assert len(hits) == REAL_SIGNALS
