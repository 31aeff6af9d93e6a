"""The frame parser gives the same frames however their bytes are cut, and survives any bytes at all."""

import contextlib
import itertools
import marshal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdag._wire import frames
from asyncdag._wire.frames import ATTACHED, BATCH, BLOB, FORGET, HEARTBEAT, RESEND, FrameError, FrameParser, header

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

HEADER_SIZE = 17
LIMITS = {BATCH: 4096, ATTACHED: 4096, BLOB: 4096, RESEND: 0, FORGET: 0, HEARTBEAT: 0}


def frames_of(kind):
    return st.tuples(st.just(kind), st.integers(0, 2**64 - 1), st.binary(max_size=min(LIMITS[kind], 100)))


batches = st.binary(max_size=100).map(lambda content: (BATCH, 0, marshal.dumps([content], 2)))

others = st.sampled_from([ATTACHED, BLOB, RESEND, FORGET, HEARTBEAT, ATTACHED, BLOB]).flatmap(frames_of)
some_frames = st.lists(batches | others, max_size=8)
reads = st.lists(st.tuples(st.integers(1, 20) | st.integers(1, 1000), st.integers(0, 2)), min_size=1, max_size=8)
"""The size of each read, and how often the parser runs after it. An interrupt can make that none, or two."""


def join(sent):
    return b"".join(header(kind, name, len(body)) + body for kind, name, body in sent)


def parse(data, reads):
    """Read as a link does."""
    parser = FrameParser(lambda *frame: parser.messages.append(frame))
    for size, runs in itertools.cycle(reads):
        if parser.partial is None:
            count = size
            parser.data += data[:count]
        else:
            count = min(size, len(parser.space()), len(data))
            parser.space()[:count] = data[:count]
            parser.counts.append(count)
        data = data[count:]
        for _ in range(runs if data and count else 1):
            parser.parse()
        while parser.messages:
            found = parser.messages.pop(0)
            yield found if type(found) is tuple else (BATCH, 0, marshal.dumps([found], 2))
        if not data:
            return


def model(data):
    """The frames before the first bad header, and whether there is one."""
    found = []
    while len(data) >= HEADER_SIZE:
        kind, name, length = data[0], int.from_bytes(data[1:9], "little"), int.from_bytes(data[9:17], "little")
        if kind not in LIMITS or length > LIMITS[kind]:
            return found, True
        if len(data) < HEADER_SIZE + length:
            break
        found.append((kind, name, data[HEADER_SIZE : HEADER_SIZE + length]))
        data = data[HEADER_SIZE + length :]
    return found, False


@contextlib.contextmanager
def small_limits():
    """So that a damaged length does not have the test reserve gigabytes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_LIMITS", LIMITS)
        yield


@seeded
@given(some_frames, reads)
def test_split_and_joined_bytes_give_the_frames_that_were_sent(sent, reads):
    assert list(parse(join(sent), reads)) == sent


@seeded
@given(some_frames, reads, st.integers(0, 900))
def test_bytes_that_stop_short_give_only_whole_frames(sent, reads, length):
    ends = itertools.accumulate(HEADER_SIZE + len(body) for _, _, body in sent)
    whole = [frame for frame, end in zip(sent, ends, strict=True) if end <= length]
    assert list(parse(join(sent)[:length], reads)) == whole


@seeded
@given(
    st.lists(others, max_size=8),
    reads,
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 2), st.binary(max_size=2))),
)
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


@pytest.mark.parametrize(
    ("kind", "length"),
    [
        (BATCH, 2**28 + 1),
        (ATTACHED, 2**28 + 1),
        (BLOB, 2**33 + 2**20 + 1),  # the largest value, and its padding
        (RESEND, 65),
        (FORGET, 1),
        (HEARTBEAT, 1),
        (0, 0),
    ],
)
@pytest.mark.parametrize("size", [1, HEADER_SIZE])
def test_a_length_past_the_limit_is_refused_from_its_header(kind, length, size):
    with pytest.raises(FrameError, match=f"{length:,} bytes"):
        list(parse(header(kind, 0, length), [(size, 1)]))


def test_a_large_body_is_gathered_where_it_will_stay():
    found = []
    parser = FrameParser(lambda *frame: found.append(frame))
    parser.data += header(BLOB, 7, 2**20)
    parser.parse()
    assert not found
    space = parser.space()
    parser.counts.append(len(space))
    parser.parse()
    ((_, name, body),) = found
    assert name == 7 and body is space.obj and len(body) == 2**20


def test_a_blob_that_there_is_no_memory_for_is_passed_over(monkeypatch):
    def allocate(size):
        if size > 2**16:
            raise MemoryError
        return bytearray(size)

    monkeypatch.setattr(frames, "_allocate", allocate)
    data = join([(BLOB, 7, bytes(2**20)), (FORGET, 8, b"")])
    assert list(parse(data, [(100_000, 1)])) == [(BLOB, 7, None), (FORGET, 8, b"")]
