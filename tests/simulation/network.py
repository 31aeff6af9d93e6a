"""Links in memory. Each keeps its own order, and seeded delays shuffle the deliveries of different links."""

import collections
import functools

from asyncdag._transport.hub import Hub
from asyncdag._transport.link import Link
from asyncdag._wire.messages import TYPES
from asyncdag._wire.payloads import BufferPayload, own

DELAYS = (0, 0, 0, 0.001, 0.001, 0.002, 0.01, 0.05)
"""Few and coarse, so that messages often arrive together."""
NOTICE_DELAYS = (0, 0.001, 0.02, 0.3, 30)
"""How long an end takes to see that its link has gone."""


class MemoryLink(Link):
    """One end. As on a socket, a message that nobody flushes never leaves."""

    def __init__(self, hub, peer, address, world):
        super().__init__(hub.ports, peer, address)
        self.hub = hub
        self.far = None
        self.broken = False
        self.on_close = lambda: None
        self._world = world
        self._outbox = []
        self._inbox = collections.deque()
        """Each message with the time of its arrival. `None` is the end of the stream."""
        self._reading = False

    def send_fields(self, kind, fields, small=False):
        if self.open:
            self._outbox.append(TYPES[kind]._make(own(f) if type(f) is BufferPayload else f for f in fields))
            self.hub.writer.dirty[self] = None

    def flush(self):
        outbox, self._outbox = self._outbox, []
        delay = self._world.random.choice(DELAYS)
        for message in outbox:
            if not self.broken:
                self.far._expect(message, delay)
                self._world.on_message(self, message)

    def _expect(self, message, delay):
        arrival = max(self.hub.loop.time() + delay, self._inbox[-1][0] if self._inbox else 0)
        self._inbox.append((arrival, message))
        self.hub.loop.call_at(arrival + 1e-6, self.catch_up, context=self._world.context)

    def start_reading(self):
        pass

    def catch_up(self):
        self._world.context.copy().run(self._read)

    def _read(self):
        if self._reading:
            return
        self._reading = True
        now = self.hub.poller.read_at = self.hub.loop.time()
        while self.open and self._inbox and self._inbox[0][0] <= now:
            _, message = self._inbox.popleft()
            if message is None:
                self.close()
                break
            try:
                self.deliver(message)
            except Exception as error:
                self.report(message, error)
        self._reading = False
        if self.hub.writer.dirty:
            self.hub.writer.settle()

    def cut(self, lose_all=False):
        """Lose the last of what is on its way, in both directions. Each end finds out in its own time."""
        random = self._world.random
        for end in () if self.broken else (self, self.far):
            end.broken = True
            for _ in range(len(end._inbox) if lose_all else random.randint(0, len(end._inbox))):
                end._inbox.pop()
            end._expect(None, random.choice(NOTICE_DELAYS))

    def close(self):
        if self.open:
            self.open = False
            self.cut()
            self.on_close()
            super().close()


class MemoryHub(Hub):
    """The library's hub, for which a connection is already a link."""

    def __init__(self, loop, name, incarnation=None):
        super().__init__(loop, name, poll_seconds=0.0)
        self.incarnation = incarnation

    def links(self):
        return [*self.dialled.values(), *self.accepted.values()]

    def _add(self, table, key, connection, address):
        table[key] = connection
        connection.on_close = functools.partial(table.pop, key, None)
        if not connection.open:  # it was lost on its way from the dial
            connection.open = True
            connection._expect(None, 0)
        return connection
