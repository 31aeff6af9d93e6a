"""`Call`, which is one run of one node. This module has the parts that await, and `CallBase` has the rest.

This module is not compiled, because anyio and `pending()` inspect the frames of a task, and a compiled coroutine has no
frame.
"""

from __future__ import annotations

import asyncio
import os
from contextvars import ContextVar
from types import CoroutineType
from typing import Any, cast

from .._runtime.context import Around, is_destruction
from .._wire.payloads import Payload
from .backlog import Backlog
from .call_base import CallBase
from .forks import exit_child


class Call(CallBase):
    """One run of a node's method, for one attempt. Creating a `Call` starts its task."""

    __slots__ = ()

    async def main(self, persisted: dict[ContextVar[Any], Any]) -> None:
        """Reuse cached outputs, or else wait for a slot and run the method. Then call `finish`, whatever happened."""
        outputs: list[Payload] | None = None
        try:
            if self.task is None:
                # An eager task factory has started this task while a message is still being delivered.
                await asyncio.sleep(0)
            if not self.cancelled:
                self.start()
                if self.node.cache is not None:
                    context = self.context()
                    while (earlier := self.cancel_earlier_call(context)) is not None:
                        await self.wait_without_slot(asyncio.wait([earlier]), "its earlier attempt to end")
                    outputs = self.reuse_or_reserve(context)
                if outputs is None:
                    if not self.try_to_take_slot():
                        await self._wait_for_slot()
                    while not self.try_to_leave_backlog():
                        answer = cast(Backlog, self.backlog).next_answer()
                        await self.wait_without_slot(answer, "its caller, which may move it to another replica")
                    result = self.run(persisted)
                    if type(result) is CoroutineType or self.node.awaits(result):
                        result = await result
                    outputs = self.pack(result)
                    # Shared memory that only the result refers to can then be handed to the reader uncopied.
                    del result
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            if os.getpid() != self.resources.pid:
                exit_child(error)
            self.finish(None, error)
        else:
            self.finish(outputs, None)

    async def observe(self, around: Around) -> Any:
        with around(self.info()):
            result = self.invoke()
            return await result if type(result) is CoroutineType or self.node.awaits(result) else result

    async def _wait_for_slot(self) -> None:
        self.waiting = "a slot" if self.node.batcher is None else "its batch"
        await self.limiter.acquire()
        self.entitled = self.holds_slot = True
        self.waiting = ""
        await self.wait_for_credit()

    async def wait_for_credit(self) -> None:
        """Wait, without holding a slot, until every outgoing edge has credit for this call's result."""
        attempt_id = self.attempt_id
        while slow := next((outlet for outlet in self.outlets if outlet.holds_back(attempt_id)), None):
            await self.wait_without_slot(slow.wait(attempt_id), "a reader to take its earlier results")
