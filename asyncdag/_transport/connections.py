"""A connection during its handshake, before it is a link."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Container
from typing import TypeVar

import anyio

from .._protocol.handshake import (
    CHALLENGE_SIZE,
    OPENING_SIZE,
    PROOF_SIZE,
    Greeting,
    HandshakeError,
    check_opening,
    check_proof,
    make_opening,
    new_challenge,
)
from . import mappings

T = TypeVar("T")

_ACCEPTED, _DECLINED = b"+", b"-"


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

    def close_unless_claimed(self) -> None:
        if not self._claimed:
            self.close()

    __del__ = close_unless_claimed

    @property
    def can_share_memory(self) -> bool:
        return mappings.AVAILABLE and self.socket.family == socket.AF_UNIX

    async def secure(self, context: ssl.SSLContext | None, *, server: bool) -> None:
        if context is not None and self.socket.family != socket.AF_UNIX:
            self.socket = secured = context.wrap_socket(self.socket, server, do_handshake_on_connect=False)
            await self.when_ready(secured.do_handshake)

    async def when_ready(self, operation: Callable[..., T], *args: object, writes: bool = False) -> T:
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


async def greet(connection: Connection, secret: bytes, group: str | None, name: str) -> None:
    """Do the dialler's half of the handshake."""
    challenge = await connection.read(CHALLENGE_SIZE)
    opening, expected = make_opening(secret, challenge, Greeting(group, name, connection.can_share_memory))
    await connection.write(opening)
    check_proof(await connection.read(PROOF_SIZE), expected, "listener")
    connection.id = challenge.hex()
    if connection.can_share_memory:
        answer, descriptors, _, _ = await connection.when_ready(socket.recv_fds, connection.socket, 1, 1)
        if answer == _DECLINED:
            return
        if not descriptors:
            raise HandshakeError("no descriptor is left" if answer else "the peer hung up during the handshake")
        connection.side = socket.socket(fileno=descriptors[0])
        connection.side.set_inheritable(False)
        connection.side.setblocking(False)


async def admit(connection: Connection, secret: bytes, groups: Container[str | None]) -> str | None:
    """Do the listener's half, and return the group whose loop the dialler wants."""
    challenge = new_challenge()
    await connection.write(challenge)
    greeting, proof = check_opening(secret, challenge, await connection.read(OPENING_SIZE))
    if greeting.group not in groups:
        raise HandshakeError(f"there is no concurrency group {greeting.group!r}")
    connection.id, connection.peer = challenge.hex(), greeting.name
    await connection.write(proof)
    if greeting.shares_memory and connection.can_share_memory:
        connection.side, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        connection.side.setblocking(False)
        with far:
            await connection.when_ready(socket.send_fds, connection.socket, [_ACCEPTED], [far.fileno()], writes=True)
    elif greeting.shares_memory:
        await connection.write(_DECLINED)
    return greeting.group
