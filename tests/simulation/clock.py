"""An event loop whose time passes only when it has nothing else to do."""

import asyncio

ITERATION_SECONDS = 20e-6


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no descriptors, and is its own selector."""

    def __init__(self):
        super().__init__()
        self._now = 1000.0
        self._selector = self

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "the loop would sleep for ever"
        self._now += max(timeout, ITERATION_SECONDS)
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    # It stands in for the guest loop too. It is never busy, and has no sockets for a host to read.

    descriptor, expected = None, 0

    def add_reader(self, descriptor, callback):
        pass

    def host(self, work):
        return work()
