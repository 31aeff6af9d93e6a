"""With the collector off, a keyed call frees what it held, however it ends."""

import contextlib

import pytest
from support import Boom, cancel, start
from tasks import garbage
from tasks.garbage import Cargo

import asyncdag


def fail(self, cargo):
    self.items.append(1)
    raise Boom


def finish(self, cargo):
    self.items.append(1)
    raise asyncdag.Return(1)


def spoil(self, cargo):
    self.items.append(lambda: None)


async def fail_after_an_item(self, cargo):
    yield cargo
    fail(self, cargo)


async def wait_for_itself(self, cargo):
    await asyncdag.current().actor.add(cargo)


@pytest.mark.parametrize("function", [fail, finish, spoil, fail_after_an_item, wait_for_itself, None])
async def test_a_call_leaves_no_reference_cycle(quick, worker, key, function):
    async def call():
        with contextlib.suppress(Boom, asyncdag.Error):
            if function is None:
                held = start(quick["a"].add_and_hold(Cargo(), worker, key))
                await worker.until(key, "start")
                await cancel(held)
            elif function is fail_after_an_item:
                async for _ in quick["a"].generate(function, Cargo()):
                    pass
            else:
                await quick["a"].run(function, Cargo())

    await quick["a"].read()
    garbage.begin()
    try:
        await start(call())
        await quick["a"].read()
    finally:
        found = garbage.end()
    assert found == {}
