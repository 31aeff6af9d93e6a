"""Segments of shared memory, as the kernel shows them."""

import collections
import pathlib

import numpy as np
import pytest

from asyncdag._transport.shm import mappings

MIB = 2**20

needed = pytest.mark.skipif(not mappings.AVAILABLE, reason="large values take the socket here")

Segment = collections.namedtuple("Segment", "inode start end")


def segments(pid="self"):
    lines = pathlib.Path(f"/proc/{pid}/maps").read_text().splitlines()
    rows = [line.split() for line in lines if "memfd:asyncdag" in line]
    return [Segment(int(row[4]), *(int(bound, 16) for bound in row[0].split("-"))) for row in rows]


def inodes(pid="self"):
    return {segment.inode for segment in segments(pid)}


def home(array):
    """The segment that an array or a tensor lives in, or `None`."""
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    return next((s.inode for s in segments() if s.start <= address < s.end), None)


def filled(value, size=MIB):
    return np.full(size, value, "u1")
