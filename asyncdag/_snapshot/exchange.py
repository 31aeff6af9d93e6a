"""The two ends of an inspection: one question and one answer, on a connection that the handshake has authenticated.

Each is a pickle after its length. A question is a function of the library's, which the actor calls with its process.
"""

from __future__ import annotations

import contextlib
import pickle
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from .._interfaces import Cluster
from .._transport import service
from .._transport.listener import INSPECTION
from .._transport.sockets.connection import Connection
from .._transport.sockets.dialler import dial_once
from .._wire.addresses import Address
from .._worker.actor_process import ActorProcess
from .reports import Unanswered

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")


async def ask(cluster: Cluster, address: Address, question: Callable[[ActorProcess], T]) -> T | Unanswered:
    """Return `question(process)`, as the actor at `address` works it out."""
    try:
        with contextlib.closing(await dial_once(address, INSPECTION, "", cluster)) as connection:
            await _send(connection, pickle.dumps(question))
            answer: T | Unanswered = pickle.loads(await _receive(connection))
    except OSError as error:
        return Unanswered(f"the connection to {address.host}, port {address.port}, failed: {error}")
    return answer


async def answer(process: ActorProcess, connection: Connection) -> None:
    """Serve one inspection. This is the session's `Inspector`."""
    # Describing thousands of calls takes a while, and reads source files, so keep it off the service loop.
    await _send(connection, await service.blocking(_work_out, process, await _receive(connection)))


def _work_out(process: ActorProcess, question: bytes) -> bytes:
    try:
        function: Callable[[ActorProcess], Any] = pickle.loads(question)
        return pickle.dumps(function(process))
    except Exception as error:  # Whatever goes wrong in here, it must not stop the actor's listener.
        return pickle.dumps(Unanswered(f"it could not describe itself: {error!r}"))


async def _send(connection: Connection, data: bytes) -> None:
    await connection.write(_LENGTH.pack(len(data)) + data)


async def _receive(connection: Connection) -> bytes:
    (length,) = _LENGTH.unpack(await connection.read(_LENGTH.size))
    return await connection.read(length)
