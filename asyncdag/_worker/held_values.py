"""Held values: results that a loop keeps for readers that an awaiting function has yet to bind.

When the function binds such a reader, the reader's plan gets a *recall node* on the loop that has the value. The recall
node waits for the value, and sends it along ordinary edges. This module has the store of held values, and the methods
of the recall node and the other internal nodes.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, cast

from .._errors import Error
from .._plan.placeholders import select
from .._plan.plan import PASS, TEE, Node
from .._plan.shapes import FrozenPath, thaw
from .._runtime.context import CURRENT
from .._runtime.packer import Pack
from .._runtime.streams import Reader, inbox_of
from .._transport import service
from .._transport.shm.ownership import hand_over
from .._wire.failures import unreadable
from .._wire.payloads import BufferPayload, ByReference, Payload, Unpicklable
from .._wire.values import decode
from .loans import Borrowers, Loan
from .tee import Tee

RecallRequest: TypeAlias = tuple[int, Sequence[FrozenPath], bool, bool, Borrowers | None]
"""The argument of a recall node. Its fields are:

- the id of the attempt that makes the value;
- the paths of the parts of the value that are wanted;
- whether this is the last reader, so that the value can be dropped;
- whether this reader was bound before the value's node started;
- for a value with `copy=False`, its other readers.
"""


class _RunningCall(Protocol):
    """The part of `Call` that the internal nodes use. Importing `Call` here would be circular."""

    attempt_id: int
    variables: Payload

    async def wait_for_credit(self) -> None: ...


class _Packed(list[Payload]):
    """A recall node's outputs when they are already payloads, and so must not be encoded again."""


def unless_packed(pack: Pack) -> Pack:
    """Wrap a node's `pack` function so that it passes `_Packed` outputs through unchanged."""
    return lambda result: result if type(result) is _Packed else pack(result)


class HeldValues:
    """The values and streams that a loop holds for one caller, keyed by the id of the attempt that made each.

    They are dropped when the caller's link is lost, so the caller knows what it has lost without asking.
    """

    def __init__(self) -> None:
        self._values: dict[int, Payload] = {}
        self._loans: dict[int, Loan] = {}
        self._tees: dict[int, Tee] = {}
        self._waiting: dict[int, dict[asyncio.Future[None], None]] = {}

    def __len__(self) -> int:
        return len(self._values) + len(self._tees) + len(self._waiting)

    def hold(self, attempt_id: int, payload: Payload) -> None:
        """Store an attempt's value, and wake the recall nodes that are waiting for it."""
        self._values[attempt_id] = hand_over(payload, to_send=True) if type(payload) is BufferPayload else payload
        for waiter in self._waiting.get(attempt_id, ()):
            service.wake(waiter)

    def tee_of(self, attempt_id: int) -> Tee:
        if attempt_id not in self._tees:
            self._tees[attempt_id] = Tee()
        return self._tees[attempt_id]

    def release(self, attempts: Iterable[int]) -> None:
        for attempt_id in attempts:
            self._values.pop(attempt_id, None)
            self._loans.pop(attempt_id, None)
            self._tees.pop(attempt_id, None)

    def clear(self) -> None:
        self.release([*self._values, *self._tees])

    def method_for(self, node: Node) -> Callable[[Any], Any]:
        """Return the function that an internal node runs in place of a user's method."""
        if node.method == TEE:
            return self._run_tee
        if node.method == PASS:
            return _pass
        if node.streams:
            return functools.partial(self._read, node.name)
        one_use = len(node.outlets) == 1 and len(node.outlets[0].parts) == 1
        return functools.partial(self._recall, node, one_use)

    async def _run_tee(self, stream: Reader) -> int:
        return await self.tee_of(_running_call().attempt_id).run(inbox_of(stream))

    def _read(self, name: str, request: tuple[int, int]) -> AsyncGenerator[Any, None]:
        """The method of a recall node that reads a held stream."""
        attempt_id, subgraph = request
        return self._tees[attempt_id].read(name, subgraph)

    def _recall(self, node: Node, one_use: bool, request: RecallRequest) -> Any:
        """The method of a recall node. Return a list of the wanted parts of a value, or a coroutine that will.

        `one_use` says that the node has a single edge, with a single part. If that part is the whole value, the payload
        is forwarded without being decoded.
        """
        attempt_id, paths, last, early, borrowers = request
        if attempt_id not in self._values:
            return self._recall_later(node, one_use, request)
        payload = self._values.pop(attempt_id) if last else self._values[attempt_id]
        if borrowers is not None and type(payload) is ByReference:
            loan = self._loans.pop(attempt_id, None) or Loan(payload.value)
            if not last:
                self._loans[attempt_id] = loan
            return _Packed(loan.give(node, paths, borrowers))
        if not paths:
            return []
        if one_use and not paths[0] and type(payload) is not ByReference:
            if last and type(payload) is BufferPayload:
                payload.sends_left = 1
            return _Packed([payload])
        try:
            value = decode(payload)
        except Exception as error:
            raise unreadable(f"The result of {node.name}", error) from error
        if not last:
            # Keep the decoded value for the next recall. It shares the payload's buffers, and readers get only copies.
            self._values[attempt_id] = ByReference(value)
        if type(value) is Unpicklable:
            if not early:
                raise Error(f"{value.why}. So only the readers that were bound before its node started can use it.")
            value = value.value
        return [select(thaw(path), value) for path in paths]

    async def _recall_later(self, node: Node, one_use: bool, request: RecallRequest) -> Any:
        """Wait for a value, and then recall it. If the value never comes, the caller cancels this call."""
        attempt_id, *_ = request
        while attempt_id not in self._values:
            await self._arrival(attempt_id)
            await _running_call().wait_for_credit()
        return self._recall(node, one_use, request)

    async def _arrival(self, attempt_id: int) -> None:
        waiter = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault(attempt_id, {})
        waiters[waiter] = None
        try:
            await waiter
        finally:
            del waiters[waiter]
            if not waiters:
                del self._waiting[attempt_id]


def _pass(value: object = None) -> object:
    """The method of a `PASS` node, which returns its argument. A mesh uses such nodes as a gate before its ranks start.

    The node also decodes the propagated variables, because no rank may start until every rank has shown that it can.
    """
    try:
        decode(_running_call().variables)
    except Exception as error:
        raise unreadable("A propagated variable", error) from error
    return value


def _running_call() -> _RunningCall:
    return cast(_RunningCall, CURRENT.get())
