"""Reaching an actor's listener, and telling a dead actor from a busy or a cut-off one."""

from __future__ import annotations

import enum
import errno
import os
import socket
from typing import Protocol

import anyio

from .._interfaces import Backend, Gone
from .._parts import parts
from .._protocol.addresses import Address
from .._protocol.handshake import TIME_LIMIT
from . import settings
from .connections import Connection, greet

_PROBE_SECONDS = 1.0
_PROCESS_CHECK_SECONDS = 10.0  # on another node, Ray may have to start a worker for it
_VERDICT_SECONDS = 90.0  # Ray takes about a minute to give up a node that has gone silent
_PAUSE_SECONDS = 0.02


class Unreachable(Exception):
    """The actor seems to live, but no link to it can be made."""


class Health(enum.Enum):
    DEAD = enum.auto()
    """This life of the actor is over."""
    ANSWERING = enum.auto()
    BUSY = enum.auto()
    """Its process is at work, but something holds the GIL."""
    SILENT = enum.auto()
    NODE_SILENT = enum.auto()
    """Its node does not answer either, and the backend has yet to give that up."""


class _Probed(Protocol):
    def show_life(self) -> str | None:
        """Send heartbeats, and return this life's name if it still listens."""


async def _life(process: _Probed) -> str | None:
    return process.show_life()


async def probe(address: Address, thorough: bool) -> Health:
    """Ask after an actor through the backend, which does not depend on any link."""
    backend = parts[Backend]
    if address.actor:
        with anyio.move_on_after(_PROBE_SECONDS):
            try:
                actor = await backend.revive(address.actor)
                life = await actor.ask(_life)
            except Gone:
                return Health.DEAD
            return Health.ANSWERING if life == address.life else Health.DEAD
    if thorough:
        with anyio.move_on_after(_PROCESS_CHECK_SECONDS):
            return Health.BUSY if await backend.is_running(address.node, address.pid) else Health.SILENT
        return Health.NODE_SILENT
    return Health.SILENT


def _socket_address(address: Address) -> tuple[socket.AddressFamily, str | tuple[str, int]]:
    """Return where this process is to dial."""
    near = address.node == parts[Backend].node
    # The file is out of reach of another user or container, and whatever cleans the temporary folder may remove it.
    if near and os.access(address.path, os.W_OK):
        return socket.AF_UNIX, address.path
    family, loopback = (socket.AF_INET6, "::1") if ":" in address.host else (socket.AF_INET, "127.0.0.1")
    # A gateway need not lead back to the node, and its refusal would be taken for a death.
    return family, (loopback if near and address.translated else address.host, address.port)


async def dial_once(address: Address, group: str | None, name: str) -> Connection:
    family, place = _socket_address(address)
    connection = Connection(socket.socket(family))
    try:
        code = connection.socket.connect_ex(place)
        if code == errno.EINPROGRESS:
            await anyio.wait_writable(connection.socket)
            code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        await connection.secure(parts[Backend].tls(server=False), server=False)
        await greet(connection, address.secret, group, name)
    except BaseException:
        connection.close()
        raise
    connection.peer = f"{address.life}/{group}"
    return connection


async def dial(address: Address, group: str | None, name: str) -> Connection:
    """Connect, or raise `Gone` if this life of the actor is over, or `Unreachable` after the silence limit."""
    deadline = anyio.current_time() + settings.silence_seconds()
    pause, strikes = _PAUSE_SECONDS, 0
    while True:
        _, place = _socket_address(address)
        tried = place if isinstance(place, str) else f"{place[0]}, port {place[1]}"
        try:
            with anyio.fail_after(min(TIME_LIMIT, settings.silence_seconds())):
                return await dial_once(address, group, name)
        except OSError as error:
            reason = f"{tried}: {str(error) or 'no answer'}"
            # From afar, a refusal could be a firewall's.
            if isinstance(error, ConnectionRefusedError) and address.node == parts[Backend].node:
                raise Gone(reason) from None
        overdue = anyio.current_time() >= deadline
        health = await probe(address, thorough=overdue)
        if health is Health.DEAD:
            raise Gone(reason)
        # It takes two in a row, as the actor may have let go of the GIL between a dial and the probe.
        undecided = health is Health.NODE_SILENT and anyio.current_time() < deadline + _VERDICT_SECONDS
        strikes = strikes + 1 if overdue and health is not Health.BUSY and not undecided else 0
        if strikes == 2:
            raise Unreachable(reason)
        await anyio.sleep(pause)
        pause = min(2 * pause, 1.0)
