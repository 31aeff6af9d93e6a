"""The same work with no framework."""

import asyncio
import multiprocessing
import socket
import subprocess
import sys
import tempfile

import numpy as np
import uvloop

from benchmarks import values
from benchmarks.contenders import Base
from benchmarks.measure import check, timed
from benchmarks.workloads import BATCH_SIZE, QUERIES, RANKS, SERVING_WINDOW, Embedder, check_vector, time_graph


class Adder(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write((int.from_bytes(data) + 1).to_bytes(8))


class Asker(asyncio.Protocol):
    def data_received(self, data):
        self.answer.set_result(int.from_bytes(data))


class Floor(Base):
    async def graph(self, shape):
        return await (self.copies(shape) if shape.array_bytes else self.socket_echo(shape))

    async def socket_echo(self, shape):
        """Eight bytes each way between two uvloops. They sleep between messages, so a loop that polls can beat it."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()

        def call(x):
            asker.answer = loop.create_future()
            transport.write(x.to_bytes(8))
            return asker.answer

        with subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs) as server:
            try:
                transport, asker = await loop.create_unix_connection(Asker, sock=ours)
                return await time_graph(call, shape)
            finally:
                server.kill()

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


async def answer_on_stdin():
    loop = asyncio.get_running_loop()
    await loop.create_unix_connection(Adder, sock=socket.socket(fileno=0))
    await loop.create_future()


if __name__ == "__main__":
    uvloop.run(answer_on_stdin())
