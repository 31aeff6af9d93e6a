"""The same work with no framework."""

import asyncio
import contextlib
import multiprocessing
import pickle
import socket
import subprocess
import sys
import tempfile

import numpy as np
import uvloop

from benchmarks import values
from benchmarks.contenders import Base
from benchmarks.measure import check, timed
from benchmarks.workloads import (
    BATCH_SIZE,
    QUERIES,
    RANKS,
    SERVING_WINDOW,
    AsyncNodes,
    Embedder,
    check_vector,
    time_graph,
)

READ_SIZE = 16 * 1024


class Floor(Base):
    async def graph(self, shape):
        return await (self.copies(shape) if shape.array_bytes else self.sockets(shape))

    async def sockets(self, shape):
        """A uvloop for each node, which starts a task for each pickle that a socket brings, and sends the result on.

        The loops sleep between messages, so one that polls can beat them.
        """
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [loop.remove_reader(output) for output in outputs])
            branches = [1] * shape.actors if shape.fan_out else [shape.actors]
            feeds, outputs = zip(*[start_chain(stack, length, shape.method) for length in branches], strict=True)
            answer, results = None, []

            def read(output):
                results.append(pickle.loads(output.recv(READ_SIZE)))
                if len(results) == len(outputs):
                    answer.set_result(results.copy() if shape.fan_out else results[0])
                    results.clear()

            def call(x):
                nonlocal answer
                answer, pickled = loop.create_future(), pickle.dumps(x)
                for feed in feeds:
                    feed.send(pickled)
                return answer

            for output in outputs:
                loop.add_reader(output, read, output)
            return await time_graph(call, shape)

    async def copies(self, shape):
        """The nodes' own work in one process, and a memcpy into used memory for each hop."""
        first, *others = [np.ones(shape.array_bytes // 8) for _ in range(shape.actors + 1)]

        async def call(x):
            np.copyto(first, x)
            x = first
            for buffer in others:
                np.copyto(buffer, x + 1)
                x = buffer
            return x

        return await time_graph(call, shape)

    async def all_reduce(self):
        """The collective alone, in a loop, as one of its ranks sees it."""
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder:
            others = [spawn.Process(target=reduce_in_step, args=(n, f"{folder}/store")) for n in range(1, RANKS)]
            try:
                for other in others:
                    other.start()
                values.join_group(0, RANKS, f"{folder}/store")
                return await timed(reduce_checked, seconds=1)
            finally:
                for other in others:
                    other.kill()


def start_chain(stack, length, method):
    """Start a process for each node. Return the sockets that lead into the first and out of the last."""
    feed, end = socket.socketpair()
    for _ in range(length):
        source, (sink, end) = end, socket.socketpair()
        with source, sink:
            node = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", __name__, method], stdin=source, stdout=sink)
            )
        stack.callback(node.kill)
    return feed, end


async def reduce_checked(i):
    check(values.all_reduce(i), i + RANKS - 1)


def reduce_in_step(rank, path):
    values.join_group(rank, RANKS, path)
    while True:
        values.all_reduce(1)


class Ceiling(Base):
    async def embed(self):
        """The model called directly, on full batches."""
        embedder = Embedder()
        expected = {query: embedder([query])[0] for query in QUERIES}

        async def step(i):
            texts = [QUERIES[(i * BATCH_SIZE + k) % len(QUERIES)] for k in range(BATCH_SIZE)]
            for text, vector in zip(texts, embedder(texts), strict=True):
                check_vector(vector, expected[text])

        return await timed(step, seconds=SERVING_WINDOW, items=BATCH_SIZE)


async def run_node(method):
    loop, source, sink = asyncio.get_running_loop(), socket.socket(fileno=0), socket.socket(fileno=1)

    async def call(pickled):
        sink.send(pickle.dumps(await method(pickle.loads(pickled))))

    loop.add_reader(source, lambda: asyncio.Task(call(source.recv(READ_SIZE)), loop=loop))
    await loop.create_future()


if __name__ == "__main__":
    uvloop.run(run_node(getattr(AsyncNodes(), sys.argv[1])))
