"""An actor's sockets. Handshakes happen on the service loop, which then hands each connection to the loop it wants."""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import ipaddress
import os
import random
import secrets
import socket
from collections.abc import Mapping

import anyio
import anyio.abc

from .._interfaces import Backend
from .._parts import ProcessPart, parts
from .._protocol.addresses import Address
from .._protocol.handshake import TIME_LIMIT
from .._weak import WeakTable
from . import service, settings
from .connections import Connection, admit
from .hubs import Hub

_MAX_STRANGERS = 256
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Listener:
    def __init__(self) -> None:
        self.open = False
        self._sockets: list[socket.socket] = []
        self._path = ""
        self._serving: concurrent.futures.Future[None] | None = None
        self._strangers: dict[anyio.CancelScope, None] = {}

    def start(self, life: str, actor: bytes, hubs: Mapping[str | None, Hub]) -> Address:
        backend = parts[Backend]
        folder = backend.socket_folder()
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tcp = _listen_on_tcp(backend.ip)
        unix = socket.socket(socket.AF_UNIX)
        self._sockets = [tcp, unix]
        parts[Listeners][life] = self
        self._path = os.path.join(folder, life[:10])
        unix.bind(self._path)
        unix.listen(socket.SOMAXCONN)
        secret = secrets.token_bytes(32)
        self.open = True
        self._serving = service.start(self._serve(secret, hubs))
        bound, port = tcp.getsockname()[:2]
        translated = ipaddress.ip_address(bound).is_unspecified
        return Address(life, backend.node, os.getpid(), self._path, backend.ip, port, secret, actor, translated)

    async def _serve(self, secret: bytes, hubs: Mapping[str | None, Hub]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for listening in self._sockets:
                    tasks.start_soon(self._accept, listening, tasks, secret, hubs)
        finally:
            for listening in self._sockets:
                listening.close()

    async def _accept(
        self, listening: socket.socket, tasks: anyio.abc.TaskGroup, secret: bytes, hubs: Mapping[str | None, Hub]
    ) -> None:
        listening.setblocking(False)
        while self.open:
            await anyio.wait_readable(listening)
            try:
                tasks.start_soon(self._admit, Connection(listening.accept()[0]), secret, hubs)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    await anyio.sleep(0.1)  # nothing announces a free descriptor

    async def _admit(self, connection: Connection, secret: bytes, hubs: Mapping[str | None, Hub]) -> None:
        if len(self._strangers) >= _MAX_STRANGERS:
            # Make room, so that silent peers can neither use up the descriptors nor keep honest ones out.
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        with anyio.move_on_after(TIME_LIMIT) as scope, contextlib.suppress(OSError):
            self._strangers[scope] = None
            try:
                await connection.secure(parts[Backend].tls(server=True), server=True)
                hub = hubs[await admit(connection, secret, hubs)]
                if self.open:
                    hub.accept(connection)
            finally:
                self._strangers.pop(scope, None)
                connection.close_unless_claimed()

    def close(self) -> None:
        """Refuse new connections, at once and from any thread."""
        if not self.open:
            return
        with contextlib.suppress(OSError):  # a dialler that finds no socket file tries TCP
            self._sockets[0].shutdown(socket.SHUT_RDWR)
        self.open = False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        assert self._serving is not None
        service.post(service.loop(), self._serving.cancel)

    def disown(self) -> None:
        """In a forked child: close its copies of the sockets, or the actor would seem to listen after its death."""
        self.open = False
        for listening in self._sockets:
            listening.close()


class Listeners(WeakTable[str, Listener], ProcessPart):
    """This process's, by life."""


def _listen_on_tcp(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return _listen_on_a_free_port(family, host)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL or host in _LOOPBACK:
            raise
    # Behind NAT, a node advertises an address that is not its own. Ray then listens on every interface too.
    return _listen_on_a_free_port(family, "")


def _listen_on_a_free_port(family: socket.AddressFamily, host: str) -> socket.socket:
    ports = settings.ports()
    for port in random.Random().sample(ports, len(ports)):
        try:
            return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"Every port of ASYNCDAG_PORTS={ports[0]}-{ports[-1]} is in use. Each actor on a node needs one.")
