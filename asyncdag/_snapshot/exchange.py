"""The two ends of an inspection: one question and one answer, on a connection that the handshake has authenticated.

Each is sent as a length followed by a pickle. A question is one of the library's functions, which the actor calls with
its `ActorProcess`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import io
import pickle
import struct
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from .._interfaces import Cluster
from .._runtime.histograms import NodeCounters
from .._transport import service
from .._transport.listener import INSPECTION
from .._transport.sockets.connection import Connection
from .._transport.sockets.dialler import dial_once
from .._wire.addresses import Address
from .._worker.actor_process import ActorProcess
from . import reports
from .records import Frame
from .reports import Unanswered

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_OTHER_CLASSES = {(cls.__module__, cls.__name__): cls for cls in (Frame, NodeCounters, Counter, defaultdict, int)}
"""The classes that an answer may hold, besides those of the module `reports`."""


class _AnswerUnpickler(pickle.Unpickler):
    """Makes only records and containers, so that an actor cannot run code on the machine of whoever looks at it."""

    def find_class(self, module: str, name: str) -> Any:
        found = vars(reports).get(name) if module == reports.__name__ else _OTHER_CLASSES.get((module, name))
        if not isinstance(found, type) or found.__module__ != module:
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an answer")
        return found


async def ask(cluster: Cluster, address: Address, question: Callable[[ActorProcess], T]) -> T | Unanswered:
    """Return `question(process)`, as the actor at `address` works it out."""
    try:
        with contextlib.closing(await dial_once(address, INSPECTION, "", cluster)) as connection:
            await _send(connection, pickle.dumps(question))
            data = await _receive(connection)
    except OSError as error:
        return Unanswered(f"the connection to {address.host}, port {address.port}, failed: {error}")
    try:
        answer: T | Unanswered = _AnswerUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        return Unanswered(f"its answer could not be read, so it may have another version of asyncdag: {error!r}")
    return answer


async def answer(process: ActorProcess, connection: Connection) -> None:
    """Serve one inspection. This is the session's `Inspector`."""
    question = await _receive(connection)
    # Describing thousands of calls takes a while, so keep it off the service loop. Keep it off the `Blocking` thread
    # too, where it would delay a recovery, or wait behind a request to a GCS that has stopped answering.
    thread = concurrent.futures.ThreadPoolExecutor(1, "asyncdag-inspection")
    worked_out = thread.submit(_work_out, process, question)
    thread.shutdown(wait=False)
    await _send(connection, await service.wait(worked_out))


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
