"""Both kinds of pipe carry any messages to either kind, in order, however full the socket is."""

import contextlib
import itertools
import marshal
import socket
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdag._transport.sockets.direct import DirectPipe
from asyncdag._transport.sockets.pipe import Pipe
from asyncdag._wire.frames import HEARTBEAT, FrameParser, header

pytestmark = pytest.mark.both_forms

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
either = pytest.mark.parametrize("kind", [Pipe, DirectPipe])

edges = st.builds(lambda bits, sign, off: sign * 2**bits + off, st.integers(0, 70), *[st.integers(-1, 1)] * 2)
texts = st.text(st.characters() | st.just("\ud800"), max_size=20)
large = st.sampled_from([5000, 65_000, 131_040, 131_060]).map(bytes)
atoms = st.none() | st.just(...) | st.booleans() | edges | st.floats() | texts | st.binary(max_size=20) | large
fields = st.recursive(atoms, lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(edges, x), max_leaves=8)
batches = st.lists(st.lists(st.tuples(st.integers(0, 30), fields), max_size=4), max_size=6)


@contextlib.contextmanager
def sockets():
    near, far = socket.socketpair()
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        near.setblocking(False)
        far.setblocking(False)
        yield near, far


@pytest.mark.parametrize(("writing", "reading"), list(itertools.product([Pipe, DirectPipe], repeat=2)))
@seeded
@given(batches, st.booleans())
def test_messages_arrive_in_order(writing, reading, batches, beats):
    with sockets() as (near, far):
        writer, reader, parser = writing(near, lambda: True), reading(far, lambda: True), FrameParser(lambda *_: None)
        for batch in batches:
            writer.outbox += batch
            writer.flush()
            assert not writer.outbox and (writer.clogged or not writer.backlog)
            writer.backlog += [header(HEARTBEAT, 0, 0)] * beats
        while reader.read(parser) or writer.backlog:
            parser.parse()
            writer.flush()
        assert marshal.dumps(parser.messages, 2) == marshal.dumps([*itertools.chain(*batches)], 2)
        assert not reader.ended


@either
def test_the_end_of_the_stream_comes_after_its_messages(kind):
    with sockets() as (near, far):
        writer, reader, parser = kind(near, lambda: True), kind(far, lambda: True), FrameParser(lambda *_: None)
        writer.outbox.append((1, (2,)))
        writer.flush()
        writer.close()
        assert reader.read(parser) and not reader.ended
        parser.parse()
        assert parser.messages == [(1, (2,))] and not reader.read(parser) and reader.ended


@either
def test_a_string_that_has_been_sent_takes_no_more_memory_than_before(kind):
    text = "".join(["文"] * 1000)
    size = sys.getsizeof(text)
    with sockets() as (near, _):
        pipe = kind(near, lambda: True)
        pipe.outbox.append((1, (text,)))
        pipe.flush()
    assert sys.getsizeof(text) == size


@either
def test_a_closed_pipe_leaves_alone_the_socket_that_has_taken_its_descriptor(kind):
    with sockets() as (near, _):
        pipe = kind(near, lambda: True)
    with sockets() as (other, far):
        assert other.fileno() == pipe.descriptor
        far.send(b"not for the pipe")
        pipe.outbox.append((1, (2,)))
        pipe.flush()
        assert not pipe.read(FrameParser(lambda *_: None)) and pipe.ended
        assert other.recv(100) == b"not for the pipe"
        with pytest.raises(BlockingIOError):
            far.recv(100)
