"""`KeyedCall`, which sends one call to its key's host, and sends it again until it has an outcome.

This module is not compiled, for the same reason as `FixedDriver`'s. `KeyedCallBase` has the methods that do not wait.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, cast

from .._engine.deployments.endpoint import Endpoint
from .._engine.scopes import Scopes
from .._errors import ActorDiedError, Error, Return
from .._interfaces import Gone
from .._parts import parts
from .._runtime.context import KEYED_ACTOR, wait_without_slot
from .._wire.failures import Cause
from .call_base import KeyedCallBase
from .directory import control
from .protocol import END_OF_STREAM, Ending, Moved, host_method
from .sends import Send
from .suspects import Suspicion
from .turns import MARK, READ, Turn
from .waits import Reading, reporting

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25
"""A call is sent again at once the first time. Each further time it waits this much longer, up to the limit."""
_MAX_LOST_LEASES = 5
_NO_ITEM = object()


class KeyedCall(KeyedCallBase):
    """One call. Use one of `run` and `stream`, once.

    The call is a retrier: it has an execution number, which is open for as long as the call may be sent again.
    """

    __slots__ = ()

    async def run(self) -> Any:
        if (turn := cast("Turn | None", KEYED_ACTOR.get())) is not None and turn.commit is not None:
            await turn.wait_for_commit()  # This task has outlived a method, whose commit decides what may repeat it.
        try:
            if not self._number:
                self._begin()
            while True:
                send = self._send_at_once() or await self._send()
                try:
                    # A caller that kept its slot could fill its host with calls that wait for calls on the same host.
                    result = await (self._wait_for(send.run()) if self._callers else send.run())
                except Exception as error:
                    if not await self._recover(send, error):
                        send.break_barriers()
                        raise
                else:
                    if self._is_node and send.has_returned:
                        raise Return(result)
                    return result
        finally:
            self._end()

    def _wait_for(self, waited: Awaitable[Any], is_item: bool = False) -> Awaitable[Any]:
        """Have the calls that wait for this one give up their slots, and let hosts see the waits of readers."""
        if self._turn is not None:
            waited = waited if is_item or not self._turn.is_open else wait_without_slot(waited, self._name)
            if len(self._callers) == 1:
                return waited
        lenders = () if self._turn else tuple([one for one in self._callers if MARK + READ not in one[2]])
        return reporting(waited, self._ancestry.identity, lenders)

    async def stream(self, reading: Reading | None = None) -> AsyncGenerator[Any, None]:
        """Yield the items. Unless the call is a node, first yield `None` once the call has been sent.

        There is no `reading` if a graph or a durable run takes the items, which it does ahead of their reader.
        """
        has_started, has_items, has_taken_end = self._is_node, False, False
        try:
            self._begin()
            while True:
                send = await self._send()
                if reading is not None:
                    reading.holder = *send.holder[:2], send.holder[2] + MARK + READ
                try:
                    async with contextlib.aclosing(send.stream(None)) as items:
                        await anext(items)
                        if not has_started:
                            has_started = True
                            yield None
                            self._note_task(reading)
                        while (item := await self._next(items)) is not _NO_ITEM:
                            if type(item) is Ending:
                                await self._take_end(send, reading)
                                has_taken_end = True
                                continue
                            if self._is_node and send.has_returned and send.has_ended:
                                raise Return(item)
                            has_items = True
                            yield item
                            self._note_task(reading)
                    return
                except Exception as error:
                    if has_items and has_taken_end and (last := await self._find_end(send, error)) is not None:
                        for item in last:
                            yield item
                        return
                    if has_items or not await self._recover(send, error):
                        send.break_barriers()
                        if isinstance(error, Moved):
                            raise Error(
                                f"The stream {self._name} was cut, as its key has left its host. Call it again."
                            ) from None
                        raise
        finally:
            if reading is not None:
                reading.end()
            self._end()

    def _next(self, items: AsyncGenerator[Any, None]) -> Awaitable[Any]:
        return self._wait_for(anext(items, _NO_ITEM), True) if self._callers else anext(items, _NO_ITEM)

    async def _take_end(self, send: Send, reading: Reading | None) -> None:
        """Tell the host that the reader has asked for the item after the last, so that the state may be stored."""
        if reading is None:
            raise Error(
                f"The stream {self._name} has changed its state, and the change has been undone: a graph or a durable "
                "run reads a stream ahead, so there is no telling whether the reader gets every item. Call the stream "
                "directly in an actor's method, or make the change in a method that is no stream."
            )
        with contextlib.suppress(Gone):  # The stream then fails too.
            await cast(Endpoint, send.runner.targets[0]).ref.ask(control, "take_end", *send.holder[1:], patient=True)

    async def _find_end(self, send: Send, error: Exception) -> list[Any] | None:
        """After a stream has failed during its commit: return `None` if it has changed nothing, else its last items."""
        if not await self._recover(send, error):
            return None
        self._method = host_method(END_OF_STREAM)
        return cast("list[Any] | None", await self.run())

    async def _send(self) -> Send:
        """Find the key's host, and wait for its admission if this call is a suspect."""
        number, endpoint = await self._directory.find(self._form)
        if (suspicion := self._suspicion) is not None and suspicion.needs_admission:
            admission = self._ancestry.identity, suspicion.goes_alone, suspicion.seconds
            is_isolated = False
            with contextlib.suppress(Gone):  # The send then fails without having run.
                is_isolated = await endpoint.ref.ask(control, "admit", *admission, patient=True)
            suspicion.note_admitted(is_isolated)
        return self._send_to(number, endpoint)

    def _note_lost_lease(self) -> None:
        self._lost_leases += 1
        if self._lost_leases >= _MAX_LOST_LEASES:
            raise Error(
                f"{self._name} has been given up, as its host has lost its lease {self._lost_leases} times while it "
                "ran. The call has taken effect once or not at all. If a method holds the GIL for that long, move its "
                "work to an ordinary actor, or raise open_store(lease=...)."
            ) from None

    async def _recover(self, send: Send, error: Exception) -> bool:
        """After a send has raised: return `False` if that is the call's outcome, or else wait until it can go again."""
        attempt, directory = send.runner.attempt, self._directory
        if attempt is None or attempt.failure is None:
            return False
        cause, has_run, layout = attempt.failure.cause, attempt.may_have_run, directory.layout
        if cause is Cause.RAISED and isinstance(error, Moved):
            directory.learn(error.layout)
            has_run = error.has_run
            if has_run and send.holder[0] == directory.identity.host_name(error.layout.host_of(self._form)):
                self._note_lost_lease()
        elif cause in (Cause.LINK_LOST, Cause.UNREACHABLE):
            if not directory.keepers:
                await directory.refresh()
            host = directory.hosts.get(directory.layout.host_of(self._form))
            if cause is Cause.UNREACHABLE and host is send.runner.targets[0]:
                return False
        elif cause is not Cause.DIED:
            return False
        elif has_run:
            self._suspicion = self._suspicion or Suspicion()
            if self._suspicion.note_death():
                raise ActorDiedError(
                    f"{self._name} has been given up, as its host has died {self._suspicion.deaths} times while it "
                    "was in flight. The call has taken effect once or not at all."
                ) from error
        self._variables = send.variables
        if has_run:
            self._attempt += 1
            parts[Scopes].note_retry(self._number, self._attempt)
        if directory.layout == layout:
            await asyncio.sleep(min(self._resends * _PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        self._resends += 1
        return True
