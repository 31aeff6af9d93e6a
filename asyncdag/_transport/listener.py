"""`Listener`, which accepts connections to an actor.

Accepting and handshakes run on the service loop. Each authenticated connection is then handed to the hub of the loop
that the dialler asked for. A dialler that asks for `INSPECTION` is served on the service loop, and gets no link.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import ipaddress
import os
import random
import secrets
import socket
from collections.abc import Awaitable, Callable

import anyio
import anyio.abc

from .._interfaces import Backend
from .._parts import ProcessPart, parts
from .._weak import WeakTable
from .._wire.addresses import Address
from .._wire.handshake import TIME_LIMIT
from . import service, settings
from .hub import Hub
from .sockets.connection import Connection, admit

INSPECTION = ""
"""What a dialler gives in place of a concurrency group, to ask what the actor is doing. No group has this name."""

_MAX_HANDSHAKES = 256
"""How many unauthenticated connections may be open at once."""
_INSPECTION_SECONDS = 60.0
"""How long an inspection may take, so that a dialler which has stopped reading holds nothing for good."""
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Listener:
    """An actor's two listening sockets: a Unix socket for its own machine, and a TCP socket for others."""

    def __init__(self, inspect: Callable[[Connection], Awaitable[None]]) -> None:
        """`inspect` serves an authenticated connection that has asked for `INSPECTION`."""
        self.open = False
        self.hubs: dict[str | None, Hub] = {}
        """The hub of each concurrency group, with the default loop's under `None`, once the actor takes calls."""
        self._inspect = inspect
        self._sockets: list[socket.socket] = []
        self._path = ""
        self._serving: concurrent.futures.Future[None] | None = None
        self._handshakes: dict[anyio.CancelScope, None] = {}
        """The cancel scopes of the handshakes in progress, oldest first."""

    def start(self, incarnation: str) -> Address:
        """Begin to listen, and return the address to dial, which includes a new secret."""
        backend = parts[Backend]
        folder = backend.socket_folder()
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tcp = _listen_on_tcp(backend.ip)
        unix = socket.socket(socket.AF_UNIX)
        self._sockets = [tcp, unix]
        parts[Listeners][incarnation] = self
        self._path = os.path.join(folder, incarnation[:10])
        unix.bind(self._path)
        unix.listen(socket.SOMAXCONN)
        secret = secrets.token_bytes(32)
        self.open = True
        self._serving = service.start(self._serve(secret))
        bound, port = tcp.getsockname()[:2]
        translated = ipaddress.ip_address(bound).is_unspecified
        return Address(incarnation, backend.node, os.getpid(), self._path, backend.ip, port, secret, b"", translated)

    async def _serve(self, secret: bytes) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for listening in self._sockets:
                    tasks.start_soon(self._accept, listening, tasks, secret)
        finally:
            for listening in self._sockets:
                listening.close()

    async def _accept(self, listening: socket.socket, tasks: anyio.abc.TaskGroup, secret: bytes) -> None:
        listening.setblocking(False)
        while self.open:
            await anyio.wait_readable(listening)
            try:
                tasks.start_soon(self._admit, Connection(listening.accept()[0]), secret)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    await anyio.sleep(0.1)  # Poll, because no event tells when a file descriptor is free.

    async def _admit(self, connection: Connection, secret: bytes) -> None:
        """Run the handshake, and hand the connection to its hub. Close the connection if that fails or times out."""
        if len(self._handshakes) >= _MAX_HANDSHAKES:
            # Evict the oldest handshake, so that silent peers can neither use up the file descriptors nor lock honest
            # peers out.
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        with anyio.move_on_after(TIME_LIMIT) as scope, contextlib.suppress(OSError):
            self._handshakes[scope] = None
            try:
                await connection.secure(parts[Backend].tls(server=True), server=True)
                group = await admit(connection, secret, [INSPECTION, *self.hubs])
                if group == INSPECTION:
                    scope.deadline += _INSPECTION_SECONDS
                    await self._inspect(connection)
                elif self.open:
                    self.hubs[group].accept(connection)
            finally:
                self._handshakes.pop(scope, None)
                connection.close_unless_handed_off()

    def close(self) -> None:
        """Refuse new connections from this moment. Existing links stay open. This method is thread-safe."""
        if not self.open:
            return
        # Shut the TCP socket down first, because a dialler that finds no socket file falls back to TCP.
        with contextlib.suppress(OSError):
            self._sockets[0].shutdown(socket.SHUT_RDWR)
        self.open = False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        assert self._serving is not None
        service.post(service.loop(), self._serving.cancel)

    def disown(self) -> None:
        """In a forked child, close the child's copies of the sockets, or a dead actor would still seem to listen."""
        self.open = False
        for listening in self._sockets:
            listening.close()


class Listeners(WeakTable[str, Listener], ProcessPart):
    """The listeners of this process, by incarnation, so that a forked child can disown them."""


def _listen_on_tcp(host: str) -> socket.socket:
    """Listen on `host`, or on every interface if `host` is not an address of this machine."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return _listen_on_a_free_port(family, host)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL or host in _LOOPBACK:
            raise
    # Behind NAT, a Ray node advertises an address that is not its own. Ray then listens on every interface too.
    return _listen_on_a_free_port(family, "")


def _listen_on_a_free_port(family: socket.AddressFamily, host: str) -> socket.socket:
    """Try the ports that `ASYNCDAG_PORTS` allows, in random order, and listen on the first that is free."""
    ports = settings.ports()
    for port in random.Random().sample(ports, len(ports)):
        try:
            return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"Every port of ASYNCDAG_PORTS={ports[0]}-{ports[-1]} is in use. Each actor on a node needs one.")
