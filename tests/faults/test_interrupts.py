"""A signal handler that raises while a value is on its way."""

import asyncio

import numpy as np
import pytest

import asyncdag
from asyncdag._transport import memory


class Reader(asyncdag.Actor):
    async def ends(self, array):
        return int(array[0]), int(array[-1])


def test_an_interrupted_copy_leaves_later_values_with_their_own_calls(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    reader = Reader.remote()
    with asyncio.Runner() as runner:
        runner.run(reader.ends([0]))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(memory._Segment, "write", interrupt)
            runner.run(reader.ends(np.full(2**20, 1, "u1")))
        for value in (2, 3, 4):
            assert runner.run(reader.ends(np.full(2**20, value, "u1"))) == (value, value)
