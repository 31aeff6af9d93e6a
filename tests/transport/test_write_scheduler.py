"""Output is written at once or in batches, and never waits long for a loop that is blocked."""

import pytest

from asyncdag._transport.sockets.write_scheduler import BACKSTOP_SECONDS, BATCH_SECONDS, WriteScheduler


class Bench:
    """A scheduler that has just written, with a clock and another thread that the test moves by hand."""

    def __init__(self):
        self.now = 1.0
        self.next_iteration = []
        self.timers = []
        self.writer = WriteScheduler(
            self.next_iteration.append, lambda: None, lambda *timer: self.timers.append(timer), lambda: self.now
        )
        self.writer.flush()

    def iterate(self):
        self.next_iteration.pop()()

    def dirty_link(self):
        link = Link()
        self.writer.dirty[link] = None
        return link

    def run_timer(self):
        ((delay, callback),) = self.timers
        assert delay == BACKSTOP_SECONDS
        self.timers.clear()
        self.now += delay
        callback()


class Link:
    writes = 0

    def flush(self):
        self.writes += 1


@pytest.fixture
def bench():
    return Bench()


def test_a_sender_that_is_alone_writes_every_link_at_once(bench):
    links = [bench.dirty_link(), bench.dirty_link()]
    bench.writer.settle(alone=True)
    assert [link.writes for link in links] == [1, 1] and not bench.writer.dirty and not bench.timers


def test_a_busy_loop_leaves_its_output_for_the_end_of_the_iteration(bench):
    link = bench.dirty_link()
    bench.now += BATCH_SECONDS / 2
    bench.writer.settle()
    bench.writer.settle()
    assert link.writes == 0 and len(bench.next_iteration) == 1
    bench.iterate()
    assert link.writes == 1


def test_a_busy_loop_writes_once_for_each_batch_of_time(bench):
    link = Link()
    for _ in range(100):
        bench.now += BATCH_SECONDS * 0.11
        bench.writer.dirty[link] = None
        bench.writer.settle()
    assert link.writes == 10 and len(bench.timers) == 1


def test_another_thread_writes_for_a_blocked_loop_each_time(bench):
    for _ in range(2):
        bench.writer.flush()
        link = bench.dirty_link()
        bench.writer.settle()
        bench.run_timer()
        assert link.writes == 1 and not bench.timers


def test_the_other_thread_leaves_a_loop_that_writes_alone_but_keeps_watching(bench):
    bench.dirty_link()
    bench.writer.settle()
    bench.now += BATCH_SECONDS
    bench.writer.flush()
    link = bench.dirty_link()
    bench.writer.settle()
    bench.run_timer()
    assert link.writes == 0
    bench.run_timer()
    assert link.writes == 1


def test_a_clogged_link_is_tried_until_it_clears(bench):
    bench.writer.clogged[link := Link()] = None
    bench.writer.watch()
    bench.run_timer()
    bench.run_timer()
    bench.writer.clogged.clear()
    bench.run_timer()
    assert link.writes == 2 and not bench.timers


def test_an_interrupted_write_is_made_later_and_so_are_those_behind_it(bench):
    def interrupt():
        del first.flush
        raise KeyboardInterrupt

    first, second = bench.dirty_link(), bench.dirty_link()
    first.flush = interrupt
    with pytest.raises(KeyboardInterrupt):
        bench.writer.flush()
    bench.run_timer()
    assert (first.writes, second.writes) == (1, 1)
