"""`Connection`, a socket that is not a link yet, and the two halves of the handshake, `greet` and `admit`.

`_wire/handshake.py` defines the bytes by which the ends authenticate each other. After that exchange, two ends that can
share memory set up a *side socket*, which carries the file descriptors of shared-memory segments.
"""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Container
from typing import TypeVar

import anyio

from ..._wire.handshake import (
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
from ..shm import mappings

T = TypeVar("T")

_ACCEPTED, _DECLINED = b"+", b"-"
"""The listener's answers to an offer to share memory."""


class Connection:
    """A socket during its handshake. It is closed when it is dropped, unless it has been handed off to a link."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.side: socket.socket | None = None
        """The side socket, if the two ends share memory."""
        self.id = self.peer = ""
        """Set by the handshake: an id that is the same at both ends, and the name of the loop at the other end."""
        self._handed_off = False
        connected.setblocking(False)
        if connected.family == socket.AF_UNIX:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * 1024**2)
        else:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def hand_off(self) -> Connection:
        """Make the caller responsible for closing the connection, and return the connection."""
        self._handed_off = True
        return self

    def close(self) -> None:
        self.socket.close()
        if self.side:
            self.side.close()

    def close_unless_handed_off(self) -> None:
        if not self._handed_off:
            self.close()

    __del__ = close_unless_handed_off

    @property
    def can_share_memory(self) -> bool:
        return mappings.AVAILABLE and self.socket.family == socket.AF_UNIX

    async def secure(self, context: ssl.SSLContext | None, *, server: bool) -> None:
        """Run the TLS handshake, unless `context` is `None` or this is a Unix socket."""
        if context is not None and self.socket.family != socket.AF_UNIX:
            self.socket = secured = context.wrap_socket(self.socket, server, do_handshake_on_connect=False)
            await self.when_ready(secured.do_handshake)

    async def when_ready(self, operation: Callable[..., T], *args: object, writes: bool = False) -> T:
        """Retry a non-blocking operation until it succeeds. `writes` says which kind of readiness to wait for."""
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
        """Read exactly `size` bytes, or raise `HandshakeError` if the peer hangs up first."""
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
    """Run the dialler's half of the handshake. `group` selects the actor's loop, and `name` names the dialling loop."""
    challenge = await connection.read(CHALLENGE_SIZE)
    opening, expected = make_opening(secret, challenge, Greeting(group, name, connection.can_share_memory))
    await connection.write(opening)
    check_proof(await connection.read(PROOF_SIZE), expected, "listener")
    connection.id = challenge.hex()
    if connection.can_share_memory:
        answer, descriptors = await connection.when_ready(mappings.receive_descriptor, connection.socket, 1)
        if answer == _DECLINED:
            return
        if not descriptors:
            raise HandshakeError("no descriptor is left" if answer else "the peer hung up during the handshake")
        connection.side = socket.socket(fileno=descriptors[0])
        connection.side.setblocking(False)


async def admit(connection: Connection, secret: bytes, groups: Container[str | None]) -> str | None:
    """Run the listener's half of the handshake, and return the concurrency group whose loop the dialler wants."""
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
