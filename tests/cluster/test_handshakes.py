"""Peers that do not know an actor's secret, at its own listener and in its place."""

import asyncio
import contextlib
import marshal
import os
import pickle
import random
import socket
import time

import pytest
from support import start

import asyncdag
from asyncdag._transport import listener
from asyncdag._transport.sockets.connection import Connection, greet
from asyncdag._wire import frames, handshake, messages
from asyncdag._wire.addresses import LOOP_PORT

from .nodes import address_of, listening_for, relayed

UNPROVED_BYTES = 1024


class Witness:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path / "unpickled")


def frame_with(witness):
    """A frame that an actor unpickles as soon as it gets it on a link."""
    install = messages.Install(LOOP_PORT, 2**61, 2**61 + 1, 1, 1, "owner", None, (pickle.dumps(witness),))
    body = marshal.dumps([(messages.KINDS[messages.Install], tuple(install))])
    return frames.header(frames.BATCH, 0, len(body)) + body


@contextlib.asynccontextmanager
async def connected(address):
    connection = Connection(socket.create_connection((address.host, address.port)))
    with contextlib.closing(connection):
        yield connection


async def read_to_end(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while True:
            data += await connection.read(1)
    return data


@pytest.fixture
async def address(left, key):
    """The address of an actor that has a call in flight throughout the test, which must end well."""
    call = start(left.hold(key, "undisturbed"))
    await left.until(key, "start")
    yield await address_of(left)
    await left.open(key)
    assert await call == "undisturbed"


async def test_a_peer_that_knows_the_secret_is_listened_to(address, witness):
    async with connected(address) as connection:
        await greet(connection, address.secret, None, "test")
        await connection.write(frame_with(witness))
        while not witness.path.exists():
            await connection.read(1)


@pytest.mark.parametrize(
    "opening",
    [
        pytest.param(lambda frame: frame * UNPROVED_BYTES, id="no handshake"),
        pytest.param(lambda frame: bytes(UNPROVED_BYTES) + frame, id="zeros"),
        pytest.param(lambda frame: random.Random(0).randbytes(UNPROVED_BYTES) + frame, id="garbage"),
        pytest.param(lambda _: frames.header(frames.BLOB, 0, 2**55).ljust(UNPROVED_BYTES), id="huge length"),
    ],
)
async def test_a_peer_with_no_secret_is_dropped_after_1_kib(address, witness, opening):
    async with connected(address) as connection, asyncio.timeout(handshake.TIME_LIMIT - 1):
        await connection.read(handshake.CHALLENGE_SIZE)
        with contextlib.suppress(ConnectionError):
            await connection.write(opening(frame_with(witness)))
        assert await read_to_end(connection) == b""
    assert not witness.path.exists()


@pytest.mark.parametrize("secret", ["empty", "one bit off", "another actor's"])
async def test_a_peer_with_a_wrong_secret_is_dropped(address, right, witness, secret):
    wrong = {
        "empty": b"",
        "one bit off": address.secret[:-1] + bytes([address.secret[-1] ^ 1]),
        "another actor's": (await address_of(right)).secret,
    }
    async with connected(address) as connection:
        write = connection.write
        connection.write = lambda data: write(data + frame_with(witness))
        with pytest.raises(ConnectionError):
            await greet(connection, wrong[secret], None, "test")
        assert await read_to_end(connection) == b""
    assert not witness.path.exists()


async def test_a_replayed_connection_is_dropped(right, witness):
    address = await address_of(right)
    async with relayed(right) as relay:
        await right.echo(witness)
    witness.path.rmdir()
    assert address.secret not in relay.sent
    async with connected(address) as connection:
        await connection.read(handshake.CHALLENGE_SIZE)
        await connection.write(bytes(relay.sent))
        assert await read_to_end(connection) == b""
    assert not witness.path.exists()


async def test_silent_and_slow_peers_are_dropped_after_5_s_and_keep_nobody_out(address, left):
    async def trickle(connection):
        with contextlib.suppress(ConnectionError):
            for _ in range(UNPROVED_BYTES - 1):
                await connection.write(b".")
                await asyncio.sleep(0.1)

    async with contextlib.AsyncExitStack() as stack:
        peers = []
        for _ in range(listener._MAX_HANDSHAKES + 1):
            began = time.monotonic()
            peers.append(await stack.enter_async_context(connected(address)))
            await peers[-1].read(handshake.CHALLENGE_SIZE)
        trickling = start(trickle(peers[-1]))
        assert await left.echo.options(concurrency_group="wide")("a new link") == "a new link"
        async with asyncio.timeout(2 * handshake.TIME_LIMIT):
            assert {await read_to_end(peer) for peer in peers} == {b""}
        assert time.monotonic() - began > handshake.TIME_LIMIT - 0.1
        await trickling


async def test_damaged_frames_from_a_proved_peer_close_that_link_alone(address):
    async with connected(address) as connection:
        await greet(connection, address.secret, None, "test")
        await connection.write(frames.header(frames.BLOB, 0, 2**55))
        await read_to_end(connection)


async def test_a_listener_that_does_not_know_the_secret_is_refused(right, witness, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SILENCE_S", "3")
    heard = []

    async def pretend(reader, writer):
        writer.write(bytes(handshake.CHALLENGE_SIZE))
        opening = await reader.readexactly(UNPROVED_BYTES)
        writer.write(opening[handshake.CHALLENGE_SIZE :][: handshake.PROOF_SIZE])  # the dialler's own proof
        writer.write(frame_with(witness))
        heard.append(b"")
        heard.append(await reader.read())

    async with listening_for(right, pretend):
        with pytest.raises(asyncdag.LinkLostError, match="does not know the actor's secret"):
            await right.echo("private")
    assert set(heard) == {b""}
    assert not witness.path.exists()
    assert await right.echo(1) == 1
