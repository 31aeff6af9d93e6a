"""The first bytes of a connection, in which each end proves that it knows the actor's secret.

    listener: challenge
    dialler:  challenge, proof, greeting (the loop that it wants, and its own name)
    listener: proof

Each proof is an HMAC of both challenges and the greeting, so none is of any use on another connection. Every part has
a fixed size, and nothing is parsed before its proof has been checked.
"""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import ssl
from collections.abc import Callable, Container
from typing import Any, TypeVar

import anyio

from . import memory

T = TypeVar("T")

TIME_LIMIT = 5.0
CHALLENGE_SIZE = PROOF_SIZE = 32
GREETING_SIZE = 960
"""With a challenge and a proof, the 1 KiB that is read from a peer that has not proved itself."""


class HandshakeError(ConnectionError):
    """The peer hung up, or does not know the secret."""


class Connection:
    """A socket on its way to a loop. It is closed if no loop claims it."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.side: socket.socket | None = None
        self.id = self.peer = ""
        self._claimed = False
        connected.setblocking(False)
        if connected.family == socket.AF_UNIX:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * 1024**2)
        else:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def claim(self) -> Connection:
        self._claimed = True
        return self

    def close(self) -> None:
        self.socket.close()
        if self.side:
            self.side.close()

    def __del__(self) -> None:
        if not self._claimed:
            self.close()

    @property
    def shares_memory(self) -> bool:
        return memory.AVAILABLE and self.socket.family == socket.AF_UNIX

    async def secure(self, context: ssl.SSLContext | None, *, server: bool) -> None:
        if context is not None and self.socket.family != socket.AF_UNIX:
            self.socket = secured = context.wrap_socket(self.socket, server, do_handshake_on_connect=False)
            await self.when_ready(secured.do_handshake)

    async def when_ready(self, operation: Callable[..., T], *args: Any, writes: bool = False) -> T:
        while True:
            try:
                return operation(*args)
            except ssl.SSLWantReadError:
                await anyio.wait_readable(self.socket)
            except ssl.SSLWantWriteError:
                await anyio.wait_writable(self.socket)
            except BlockingIOError:
                await (anyio.wait_writable if writes else anyio.wait_readable)(self.socket)

    async def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.when_ready(self.socket.recv, size - len(data))):
                raise HandshakeError("the peer hung up during the handshake")
            data += more
        return data

    async def write(self, data: bytes) -> None:
        while data:
            data = data[await self.when_ready(self.socket.send, data, writes=True) :]


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


async def greet(connection: Connection, secret: bytes, group: str | None, name: str) -> None:
    """The dialler's half."""
    theirs, ours = await connection.read(CHALLENGE_SIZE), secrets.token_bytes(CHALLENGE_SIZE)
    greeting = json.dumps([group, name]).encode().ljust(GREETING_SIZE)
    transcript = theirs + ours + greeting
    await connection.write(ours + _proof(secret, b"dialler", transcript) + greeting)
    if not hmac.compare_digest(await connection.read(PROOF_SIZE), _proof(secret, b"listener", transcript)):
        raise HandshakeError("the listener does not know the actor's secret")
    connection.id = theirs.hex()
    if connection.shares_memory:
        _, descriptors, _, _ = await connection.when_ready(socket.recv_fds, connection.socket, 1, 1)
        if not descriptors:
            raise HandshakeError("the peer hung up during the handshake")
        connection.side = socket.socket(fileno=descriptors[0])
        connection.side.set_inheritable(False)
        connection.side.setblocking(False)


async def admit(connection: Connection, secret: bytes, groups: Container[str | None]) -> str | None:
    """The listener's half. Gives the group whose loop the dialler wants."""
    ours = secrets.token_bytes(CHALLENGE_SIZE)
    await connection.write(ours)
    theirs, proof = await connection.read(CHALLENGE_SIZE), await connection.read(PROOF_SIZE)
    greeting = await connection.read(GREETING_SIZE)
    transcript = ours + theirs + greeting
    if not hmac.compare_digest(proof, _proof(secret, b"dialler", transcript)):
        raise HandshakeError("the dialler does not know the actor's secret")
    names: tuple[str | None, str] = json.loads(greeting)
    group, connection.peer = names
    if group not in groups:
        raise HandshakeError(f"there is no concurrency group {group!r}")
    connection.id = ours.hex()
    await connection.write(_proof(secret, b"listener", transcript))
    if connection.shares_memory:
        connection.side, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        connection.side.setblocking(False)
        with far:
            await connection.when_ready(socket.send_fds, connection.socket, [b"."], [far.fileno()], writes=True)
    return group
