"""The frame parser gives the same frames however their bytes are cut, and survives any bytes at all."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdag._protocol import frames
from asyncdag._protocol.frames import BATCH, BLOB, HEAVY, FrameError, Parser, header

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

KINDS = [BATCH, BLOB, HEAVY]
LIMIT = 4096

some_frames = st.lists(st.tuples(st.sampled_from(KINDS), st.binary(max_size=100)), max_size=8)
reads = st.lists(st.tuples(st.integers(1, 12) | st.integers(1, 1000), st.booleans()), min_size=1, max_size=8)
"""The size of each read, and whether it goes straight into the parser's space when there is one."""


def join(sent):
    return b"".join(header(kind, len(body)) + body for kind, body in sent)


def parse(data, reads):
    """Read as a link does, into one buffer that is overwritten by the next read."""
    parser, buffer = Parser(), memoryview(bytearray(1000))
    for size, direct in itertools.cycle(reads):
        if not data:
            return
        space = parser.space if direct and parser.space is not None else buffer
        count = min(size, len(space), len(data))
        space[:count], data = data[:count], data[count:]
        for kind, body in parser.feed(buffer[:count]) if space is buffer else parser.filled(count):
            yield kind, body if kind == BLOB else bytes(body)  # a blob must outlive the read


def model(data):
    """The frames before the first bad header, and whether there is one."""
    found = []
    while len(data) >= 8:
        kind, length = data[0], int.from_bytes(data[1:8], "little")
        if kind not in KINDS or length > LIMIT:
            return found, True
        if len(data) < 8 + length:
            break
        found.append((kind, data[8 : 8 + length]))
        data = data[8 + length :]
    return found, False


@contextlib.contextmanager
def small_limits():
    """So that a damaged length does not have the test reserve gigabytes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_LIMITS", dict.fromkeys(KINDS, LIMIT))
        yield


@seeded
@given(some_frames, reads)
def test_split_and_joined_bytes_give_the_frames_that_were_sent(sent, reads):
    assert list(parse(join(sent), reads)) == sent


@seeded
@given(some_frames, reads, st.integers(0, 900))
def test_bytes_that_stop_short_give_only_whole_frames(sent, reads, length):
    ends = itertools.accumulate(8 + len(body) for _, body in sent)
    whole = [frame for frame, end in zip(sent, ends, strict=True) if end <= length]
    assert list(parse(join(sent)[:length], reads)) == whole


@seeded
@given(some_frames, reads, st.lists(st.tuples(st.integers(0, 900), st.integers(0, 2), st.binary(max_size=2))))
def test_damaged_bytes_are_refused_at_the_first_bad_header(sent, reads, damage):
    data = bytearray(join(sent))
    for at, removed, inserted in damage:
        at %= len(data) + 1
        data[at : at + removed] = inserted
    expected, bad = model(bytes(data))
    found = []
    with small_limits(), pytest.raises(FrameError) if bad else contextlib.nullcontext():
        for frame in parse(bytes(data), reads):
            found.append(frame)
    assert found == (expected[: len(found)] if bad else expected)


@pytest.mark.parametrize(("kind", "length"), [(BATCH, 2**28 + 1), (HEAVY, 2**28 + 1), (BLOB, 2**33 + 1), (0, 0)])
@pytest.mark.parametrize("size", [1, 8])
def test_a_length_past_the_limit_is_refused_from_its_header(kind, length, size):
    with pytest.raises(FrameError, match=f"{length:,} bytes"):
        list(parse(header(kind, length), [(size, False)]))


def test_a_large_body_is_gathered_where_it_will_stay():
    parser = Parser()
    assert parser.feed(memoryview(header(BLOB, 2**20))) == []
    space = parser.space
    ((_, body),) = parser.filled(len(space))
    assert body is space.obj and len(body) == 2**20
