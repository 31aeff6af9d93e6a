"""Ways to count what happens in actors of the local backend, even while their loops are blocked."""

import asyncio
import contextlib
import gc
import pathlib
import tracemalloc
import weakref

from support import Board, Worker, start

MIB = 1024**2
PATIENCE = 20
"""Seconds after which a wait counts as a hang."""

_boards = weakref.WeakValueDictionary()


def _find_board(number):
    return _boards[number]


class SharedBoard(Board):
    """A board that pickles as itself, so that a test and its actors all have the one."""

    def __init__(self):
        super().__init__()
        self.sent = self.unused = self.peak = 0
        """How many `Load`s have been pickled, how many of those have not been used, and the most that that has been."""
        _boards[id(self)] = self

    def __reduce__(self):
        return _find_board, (id(self),)

    def open(self, key):
        self.note(("gate", key), "open")

    def open_all(self):
        for (key, event, _), signal in list(self.signals.items()):
            if event == "open" and not signal.done():
                self.note(key, event)

    async def opened(self, key):
        await asyncio.wrap_future(self.gate(key))

    async def until(self, key, event, count=1):
        await soon(asyncio.wrap_future(self.signal(key, event, count)))


class Watched(Worker):
    def __init__(self, board, name="worker"):
        super().__init__(name)
        self.board = board


class Load:
    """A value of some size, which counts how many of its kind are between their sender and their user."""

    def __init__(self, board, size, ballast=None):
        self.board = board
        self.size = size
        self.ballast = ballast

    def __reduce__(self):
        board = self.board
        with board.lock:
            board.sent += 1
            board.unused += 1
            board.peak = max(board.peak, board.unused)
        return Load, (board, self.size, bytes(self.size))

    def use(self):
        with self.board.lock:
            self.board.unused -= 1
        return len(self.ballast)


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def round_trips(*workers, group="wide"):
    """Give what must not happen its chance to. With a `group`, the workers' default loops may be blocked."""
    for _ in range(10):
        for worker in workers:
            await worker.echo.options(concurrency_group=group)()


@contextlib.asynccontextmanager
async def stalled(worker, board):
    """Block a worker's default loop, so that it reads nothing."""
    blocking = start(worker.block("stall"))
    await board.until("stall", "start")
    yield
    board.open("stall")
    await soon(blocking)


async def steady(board, *workers, group="wide"):
    """Return once `Load`s have been sent, and no more are. Only the sender's own loop shows that it is idle."""
    while True:
        before = board.sent
        await round_trips(*workers, group=group)
        if 0 < before == board.sent:
            return


def held_mib():
    """Return what Python has allocated since tracing began, plus the segments of shared memory that are mapped."""
    gc.collect()
    segments = {}
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        if "memfd:asyncdag" in line:
            span, _, _, _, inode, *_ = line.split()
            first, last = span.split("-")
            segments[inode] = int(last, 16) - int(first, 16)
    return (tracemalloc.get_traced_memory()[0] + sum(segments.values())) / MIB
