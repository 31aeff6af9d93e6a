"""A limiter's slots go to its waiters in order, and none is ever lost or made."""

import asyncio
import gc
import random

from asyncdag._runtime.limiter import Limiter


def waiter(log, name, present=True):
    return lambda: log.append(name) or present


def full_limiter(*grants):
    limiter = Limiter(1)
    assert limiter.try_acquire()
    for grant in grants:
        limiter.enqueue(grant)
    return limiter


def test_it_has_as_many_slots_as_its_limit():
    limiter = Limiter(2)
    assert [limiter.try_acquire() for _ in range(3)] == [True, True, False]
    limiter.release()
    assert [limiter.try_acquire() for _ in range(2)] == [True, False]


def test_each_release_goes_to_the_oldest_waiter_and_not_to_a_newcomer():
    log = []
    limiter = full_limiter(*[waiter(log, name) for name in "abc"])
    for granted in ("a", "ab", "abc"):
        limiter.release()
        assert "".join(log) == granted and not limiter.try_acquire()


def test_a_waiter_is_given_a_slot_that_came_free_before_it_was_in_the_queue():
    log, limiter = [], Limiter(1)
    limiter.enqueue(waiter(log, "a"))
    assert log == ["a"] and limiter.free == 0


def test_a_waiter_that_withdraws_is_passed_over_and_frees_nothing():
    log = []
    leaving = waiter(log, "a")
    limiter = full_limiter(leaving, waiter(log, "b"))
    limiter.withdraw(leaving)
    assert log == [] and limiter.free == 0
    limiter.release()
    assert log == ["b"]


def test_a_waiter_that_withdraws_just_after_its_grant_passes_the_slot_on():
    log = []
    leaving = waiter(log, "a")
    limiter = full_limiter(leaving, waiter(log, "b"))
    limiter.release()
    limiter.withdraw(leaving)
    assert log == ["a", "b"] and limiter.free == 0


def test_a_waiter_that_has_gone_does_not_take_the_slot_with_it():
    log = []
    limiter = full_limiter(waiter(log, "gone", present=False), waiter(log, "b"))
    limiter.release()
    assert log == ["gone", "b"] and limiter.free == 0


def test_lifting_lets_in_those_who_wait_and_those_who_come_later():
    log = []
    limiter = full_limiter(waiter(log, "a"), waiter(log, "b"))
    limiter.lift()
    assert log == ["a", "b"] and all(limiter.try_acquire() for _ in range(1000))


def test_in_any_order_of_steps_the_holders_are_the_oldest_that_have_not_left():
    choose, limiter = random.Random(0), Limiter(3)
    granted, present = [], {}
    for number in range(3000):
        if not present or choose.random() < 0.48:
            present[number] = waiter(granted, number)
            limiter.enqueue(present[number])
        else:
            name = choose.choice(list(present))
            grant = present.pop(name)
            if name in granted and choose.random() < 0.5:
                limiter.release()
            else:
                limiter.withdraw(grant)
        granted[:] = [name for name in granted if name in present]
        assert granted == list(present)[:3] and limiter.free == 3 - len(granted)


async def test_waiting_leaves_nothing_for_the_collector():
    limiter = Limiter(1)
    gc.collect()
    gc.disable()
    try:
        await limiter.acquire()
        for _ in range(1000):
            asyncio.get_running_loop().call_soon(limiter.release)
            await limiter.acquire()
        assert gc.collect() < 1000
    finally:
        gc.enable()
