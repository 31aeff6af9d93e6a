"""A sender's window and its reader's bound the bytes between them, and never stall a reader that keeps up."""

import collections
import random

import pytest

from asyncdag._wire.credit import ReceiveWindow, SendWindow


def test_a_window_is_full_from_its_limit():
    window = SendWindow(100)
    window.charge(99)
    assert not window.full
    window.charge(1)
    assert window.full


def test_only_the_ack_that_makes_room_says_so():
    window = SendWindow(100)
    window.charge(150)
    assert [window.ack(cost) for cost in (50, 1, 99)] == [False, True, False]
    assert window.credit == window.limit


def test_an_oversized_value_passes_alone():
    sender = SendWindow(100)
    reader = ReceiveWindow(100, sender.ack)
    sender.charge(10_000)
    assert sender.full
    reader.take(10_000)
    assert not sender.full and sender.credit == sender.limit


def test_small_messages_are_acknowledged_in_instalments():
    acks = []
    reader = ReceiveWindow(8000, acks.append)
    for _ in range(8000):
        reader.take(1)
    assert sum(acks) == 8000 and 2 <= len(acks) <= 16


@pytest.mark.parametrize("limit", [1, 7, 8, 100, 4096])
def test_in_any_order_the_bytes_are_bounded_and_the_sender_is_never_stuck(limit):
    choose, largest = random.Random(limit), 3 * limit
    unread, acks = collections.deque(), collections.deque()
    sender, reader = SendWindow(limit), ReceiveWindow(limit, acks.append)

    def send():
        unread.append(choose.choice((1, choose.randint(1, largest))))
        sender.charge(unread[-1])

    for _ in range(3000):
        steps = [
            (not sender.full, send),
            (unread, lambda: reader.take(unread.popleft())),
            (acks, lambda: sender.ack(acks.popleft())),
        ]
        possible = [step for can, step in steps if can]
        assert possible, "the window is full, with nothing left to acknowledge"
        choose.choice(possible)()
        assert sum(unread) <= limit - sender.credit < limit + largest
