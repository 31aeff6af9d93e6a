"""A suite to copy from. Run it with `pytest examples/testing`."""

import asyncio

import pytest
from shop import OutOfStock, Stock, Till, open_checkout

import asyncdag


@pytest.fixture(scope="module")
def till(asyncdag_runtime):
    """It has no state that tests change, so they share one."""
    return Till.remote({"tea": 3})


@pytest.fixture
def stock(asyncdag_runtime):
    """Each test gets its own, which is stopped when the test ends."""
    return Stock.remote({"tea": 5})


@pytest.fixture
async def checkout(stock, till):
    return await open_checkout(stock, till)


async def test_an_actor_class_is_also_a_plain_class():
    assert await Till({"tea": 3}).charge("tea", 2) == 6


async def test_an_order_is_charged(checkout):
    assert await checkout.execute("tea", 2) == 6


async def test_an_unknown_item_is_refused_and_never_charged(checkout):
    with pytest.raises(OutOfStock):
        await checkout.execute("coffee", 1)
    assert (await checkout.statistics()).nodes["Till.charge"].calls == 0


async def test_an_order_waits_for_a_delivery(checkout, stock):
    order = asyncio.create_task(checkout.execute("tea", 8))
    await stock.deliver("tea", 3)
    assert await order == 24


async def test_an_actor_can_be_replaced_by_a_fake(stock):
    class FreeTill(asyncdag.Actor):
        async def charge(self, item, count):
            return 0

    checkout = await open_checkout(stock, FreeTill.remote())
    assert await checkout.execute("tea", 2) == 0


async def test_an_order_fails_when_the_stock_dies(checkout, stock):
    asyncdag.kill(stock)
    with pytest.raises(asyncdag.ActorDiedError):
        await checkout.execute("tea", 1)
