"""Restoring a caller's order, whatever order its calls and its reports arrive in."""

import asyncio
import random

import pytest

import asyncdag
from asyncdag._worker.sequencer import Progress, Sequencer


async def call(sequencer, number, previous, sent):
    with sequencer.arrive(number, previous) as ticket:
        await ticket.wait(None)
        sent.append(number)


@pytest.mark.parametrize("seed", range(50))
async def test_calls_run_in_order_though_some_are_lost_or_cancelled_and_reports_are_late(seed):
    chance, sequencer, sent, tasks = random.Random(seed), Sequencer(), [], {}
    lost = chance.sample(range(1, 21), 5)
    arriving = [number for number in range(1, 21) if number not in lost]
    reports = [Progress(21 + n, [number for number in range(1, 21) if number not in lost[:n]]) for n in range(6)]
    cancelled = []
    for event in chance.sample([*arriving, *reports], len(arriving) + len(reports)):
        if isinstance(event, Progress):
            sequencer.hear(event)
        else:
            tasks[event] = asyncio.create_task(call(sequencer, event, event - 1, sent))
        await asyncio.sleep(0)
        if event in arriving and chance.random() < 0.2 and tasks[event].cancel():
            cancelled.append(event)
    await asyncio.wait(tasks.values())
    assert sent == [number for number in arriving if number not in cancelled]
    assert sequencer.is_idle


async def test_a_call_that_is_run_again_does_not_wait():
    sequencer, sent = Sequencer(), []
    for number in (1, 2, 3, 2):
        await call(sequencer, number, number - 1, sent)
    assert sent == [1, 2, 3, 2]


async def test_the_calls_of_a_dead_caller_do_not_run_without_an_earlier_one():
    sequencer, sent = Sequencer(), []
    second = asyncio.create_task(call(sequencer, 2, 1, sent))
    await asyncio.sleep(0)
    assert sequencer.is_stalled
    sequencer.abandon()
    with pytest.raises(asyncdag.Error, match="caller has died"):
        await second
    assert sequencer.is_idle and not sent
