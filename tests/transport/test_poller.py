"""When a loop busy-polls, and when it sleeps."""

import asyncio

import pytest

from asyncdag._transport.sockets import poller as module


@pytest.fixture
async def poller(monkeypatch):
    """A poller that has just had traffic. Its clock stands still, so it never stops by itself."""
    monkeypatch.setattr(module, "perf_counter", lambda: 1.0)
    poller = module.Poller(asyncio.get_running_loop(), 1.0)
    poller.read_at = 1.0
    poller.note_traffic()
    yield poller
    poller.rest()


async def is_polling(poller):
    for _ in range(20):
        await asyncio.sleep(0)
    return poller.writer.awake


async def test_a_resting_loop_sleeps_until_there_is_more_traffic(poller, monkeypatch):
    assert await is_polling(poller)
    poller.rest()
    assert not await is_polling(poller)

    monkeypatch.setattr(module, "perf_counter", lambda: 2.0)
    poller.read_at = 2.0
    poller.note_traffic()
    assert await is_polling(poller)


async def test_traffic_from_before_the_rest_does_not_start_polling(poller):
    poller.rest()
    assert not await is_polling(poller)
