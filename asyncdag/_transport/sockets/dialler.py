"""`dial`, which connects to an actor's listener, and `probe`, which tells a dead actor from a busy or cut-off one."""

from __future__ import annotations

import enum
import errno
import os
import socket
from typing import Protocol

import anyio

from ..._interfaces import Backend, Cluster, Gone
from ..._parts import parts
from ..._wire.addresses import Address
from ..._wire.handshake import TIME_LIMIT
from .. import settings
from .connection import Connection, greet

_PROBE_SECONDS = 1.0
_PROCESS_CHECK_SECONDS = 10.0  # On another Ray node, Ray may have to start a worker for the check.
_NODE_DEATH_SECONDS = 90.0  # Ray takes about a minute to declare a silent Ray node dead.
_PAUSE_SECONDS = 0.02


class Unreachable(Exception):
    """The actor is not known to be dead, but no link to it can be made."""


class Health(enum.Enum):
    """What `probe` found out about one incarnation of an actor."""

    DEAD = enum.auto()
    """The incarnation has ended, or has stopped listening."""
    ANSWERING = enum.auto()
    """The incarnation answered a control call."""
    BUSY = enum.auto()
    """The incarnation did not answer, but its process is running. Presumably something holds the GIL."""
    SILENT = enum.auto()
    """The incarnation did not answer, and its process either is not running or was not checked."""
    NODE_SILENT = enum.auto()
    """The actor's Ray node does not answer either, and the backend has not declared that node dead yet."""


class _Probed(Protocol):
    """What a probe needs of `ActorProcess`, which is in a higher layer."""

    def prove_alive(self) -> str | None:
        """Send heartbeats, and return the incarnation's name, or `None` if the actor has stopped listening."""


async def _incarnation(process: _Probed) -> str | None:
    return process.prove_alive()


async def probe(address: Address, thorough: bool) -> Health:
    """Check an actor's health with a control call, which does not depend on any link.

    If there is no answer and `thorough` is set, also ask the backend whether the actor's process is running.
    """
    backend = parts[Backend]
    if address.actor:
        with anyio.move_on_after(_PROBE_SECONDS):
            try:
                actor = await backend.revive(address.actor)
                incarnation = await actor.ask(_incarnation)
            except Gone:
                return Health.DEAD
            return Health.ANSWERING if incarnation == address.incarnation else Health.DEAD
    if thorough:
        with anyio.move_on_after(_PROCESS_CHECK_SECONDS):
            return Health.BUSY if await backend.is_running(address.node, address.pid) else Health.SILENT
        return Health.NODE_SILENT
    return Health.SILENT


def _socket_address(address: Address, cluster: Cluster) -> tuple[socket.AddressFamily, str | tuple[str, int]]:
    """Return the socket family and address to dial: the actor's Unix socket if it is usable, and otherwise TCP."""
    near = address.node == cluster.node
    # Even on the same machine, the socket file may belong to another user or container, or a cleaner of temporary files
    # may have removed it.
    if near and os.access(address.path, os.W_OK):
        return socket.AF_UNIX, address.path
    family, loopback = (socket.AF_INET6, "::1") if ":" in address.host else (socket.AF_INET, "127.0.0.1")
    # On the same machine, bypass a NAT gateway. It may not route back here, and its refusal would look like a death.
    return family, (loopback if near and address.translated else address.host, address.port)


async def dial_once(address: Address, group: str | None, name: str, cluster: Cluster | None = None) -> Connection:
    """Connect and run the handshake, with no retry and no timeout. Raise `OSError` if either fails.

    A process that has no session passes the `cluster` that it is looking at.
    """
    cluster = cluster or parts[Backend]
    family, place = _socket_address(address, cluster)
    connection = Connection(socket.socket(family))
    try:
        code = connection.socket.connect_ex(place)
        if code == errno.EINPROGRESS:
            await anyio.wait_writable(connection.socket)
            code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        await connection.secure(cluster.tls(server=False), server=False)
        await greet(connection, address.secret, group, name)
    except BaseException:
        connection.close()
        raise
    connection.peer = f"{address.incarnation}/{group}"
    return connection


async def dial(address: Address, group: str | None, name: str) -> Connection:
    """Connect to one of an actor's loops, retrying with backoff.

    Raises `Gone` if the incarnation has ended, and `Unreachable` if no connection is made within the silence limit. The
    limit is extended while the actor is busy, and for a time while the backend has yet to give up on a silent Ray node.
    """
    deadline = anyio.current_time() + settings.silence_seconds()
    pause, strikes = _PAUSE_SECONDS, 0
    while True:
        _, place = _socket_address(address, parts[Backend])
        tried = place if isinstance(place, str) else f"{place[0]}, port {place[1]}"
        try:
            with anyio.fail_after(min(TIME_LIMIT, settings.silence_seconds())):
                return await dial_once(address, group, name)
        except OSError as error:
            reason = f"{tried}: {str(error) or 'no answer'}"
            # A refusal proves a death only on the same machine. From another machine, it could come from a firewall.
            if isinstance(error, ConnectionRefusedError) and address.node == parts[Backend].node:
                raise Gone(reason) from None
        overdue = anyio.current_time() >= deadline
        health = await probe(address, thorough=overdue)
        if health is Health.DEAD:
            raise Gone(reason)
        # Give up only after two strikes in a row. A busy actor may have released the GIL between the dial and the
        # probe.
        undecided = health is Health.NODE_SILENT and anyio.current_time() < deadline + _NODE_DEATH_SECONDS
        strikes = strikes + 1 if overdue and health is not Health.BUSY and not undecided else 0
        if strikes == 2:
            raise Unreachable(reason)
        await anyio.sleep(pause)
        pause = min(2 * pause, 1.0)
