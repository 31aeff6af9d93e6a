"""What a loop holds for the readers that an awaiting function has yet to name, and the nodes that give it to them."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, cast

from .._codec.failures import unreadable
from .._codec.payloads import BufferPayload, ByReference, Payload, Unpicklable
from .._codec.values import decode
from .._errors import Error
from .._graph.placeholders import select
from .._graph.plans import PASS, TEE, Node
from .._graph.shapes import FrozenPath, thaw
from .._transport import service
from .._transport.ownership import hand_over
from .context import CURRENT
from .edges import Heading
from .packing import Pack
from .streams import Reader, inbox_of
from .tees import Tee

Order: TypeAlias = tuple[int, Sequence[FrozenPath], bool, bool]
"""What a recall is given: the attempt that made the value, the parts that are wanted, whether no reader can follow,
and whether this one was named before the value's node had started."""


class _RunningCall(Protocol):
    heading: Heading

    async def wait_for_room(self) -> None: ...


class _Packed(list[Payload]):
    """A recall's outputs, where they are the held payload itself."""


def unless_packed(pack: Pack) -> Pack:
    return lambda result: result if type(result) is _Packed else pack(result)


class Holdings:
    """Those of one caller's link, by attempt. They go with that link, so the caller knows when it has lost them."""

    def __init__(self) -> None:
        self._values: dict[int, Payload] = {}
        self._tees: dict[int, Tee] = {}
        self._waiting: dict[int, dict[asyncio.Future[None], None]] = {}

    def __len__(self) -> int:
        return len(self._values) + len(self._tees) + len(self._waiting)

    def hold(self, attempt_id: int, payload: Payload) -> None:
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
            self._tees.pop(attempt_id, None)

    def clear(self) -> None:
        self.release([*self._values, *self._tees])

    def method_for(self, node: Node) -> Callable[[Any], Any]:
        """Return what one of the library's own nodes runs."""
        if node.method == TEE:
            return self._run_tee
        if node.method == PASS:
            return _pass
        if node.streams:
            return functools.partial(self._read, node.name)
        one_use = len(node.outlets) == 1 and len(node.outlets[0].parts) == 1
        return functools.partial(self._recall, node.name, one_use)

    async def _run_tee(self, stream: Reader) -> int:
        return await self.tee_of(_running_call().heading[0]).run(inbox_of(stream))

    def _read(self, name: str, order: tuple[int, int]) -> AsyncGenerator[Any, None]:
        attempt_id, piece = order
        return self._tees[attempt_id].read(name, piece)

    def _recall(self, name: str, one_use: bool, order: Order) -> Any:
        """Return a list of the parts that are wanted, or a coroutine that gives one."""
        attempt_id, paths, last, early = order
        if attempt_id not in self._values:
            return self._recall_later(name, one_use, order)
        payload = self._values.pop(attempt_id) if last else self._values[attempt_id]
        if not paths:
            return []
        if one_use and not paths[0] and type(payload) is not ByReference:
            if last and type(payload) is BufferPayload:
                payload.sends_left = 1
            return _Packed([payload])
        try:
            value = decode(payload)
        except Exception as error:
            raise unreadable(f"The result of {name}", error) from error
        if not last:  # for the next selection. It shares the payload's buffers, and readers get only copies.
            self._values[attempt_id] = ByReference(value)
        if type(value) is Unpicklable:
            if not early:
                raise Error(f"{value.why}. So only the readers that were bound before its node started can use it.")
            value = value.value
        return [select(thaw(path), value) for path in paths]

    async def _recall_later(self, name: str, one_use: bool, order: Order) -> Any:
        """If the value never comes, the caller cancels this."""
        while order[0] not in self._values:
            await self._arrival(order[0])
            await _running_call().wait_for_room()
        return self._recall(name, one_use, order)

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
    """No rank of a mesh may start before each has shown that it can decode the propagated variables too."""
    try:
        decode(_running_call().heading[3])
    except Exception as error:
        raise unreadable("A propagated variable", error) from error
    return value


def _running_call() -> _RunningCall:
    return cast(_RunningCall, CURRENT.get())
