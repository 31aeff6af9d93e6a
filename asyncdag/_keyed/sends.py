"""`Send`, one attempt to make a keyed call at one host."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .._engine.deployments.attempt import Attempt
from .._engine.execution import Inheritance
from .._engine.fixed.driver import FixedDriver
from .._runtime.context import KEYED_STREAMS
from .._runtime.edges import Envelope
from .._transport import service
from .._wire.addresses import Address, LoopAddress
from .._wire.contexts import Ancestry, KeyHolder, Retrier
from .._wire.payloads import Payload

_new_tuple = tuple.__new__  # Faster than a named tuple's own `__new__`, which is written in Python.


class Send(FixedDriver):
    """A direct call to a host, which makes one attempt, under the id of its `KeyedCall`."""

    __slots__ = ("_inherited", "ancestry", "count", "holder", "number")

    ancestry: Ancestry
    number: int
    count: int
    holder: KeyHolder

    def begin(self) -> bool:
        token = KEYED_STREAMS.set(()) if KEYED_STREAMS.get() else None  # The request names them already.
        try:
            admitted = self.execution.begin(self.runner.targets)
        finally:
            if token is not None:
                KEYED_STREAMS.reset(token)
        self._inherited, self.execution.is_plain = self.execution.inherited, False
        if self._inherited is not None:  # A failure that is followed by another send breaks no barriers.
            self.execution.inherited = self._inherited._replace(breaks_barriers=False)
        return admitted

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        identity, retriers, batch_items, run, _ = self.ancestry
        via, inherited = _loop_at(attempt.route.placements[0].address), self._inherited
        if retriers:  # The retrier of a node on this process's own loop has named no loop to be reached through.
            retriers = tuple([one if one.via else one._replace(via=via) for one in retriers])
        own = _new_tuple(Retrier, (service.PROCESS, self.number, self.count, via))
        ancestry = _new_tuple(Ancestry, (identity, (*retriers, own), batch_items, run, (self.holder,)))
        scope, outer = inherited[:2] if inherited else (None, None)
        self.execution.inherited = _new_tuple(Inheritance, (scope, outer, ancestry, False))
        return super().inputs(attempt)

    async def _recover(self, attempt: Attempt, delivered: bool = False) -> bool:
        return False

    @property
    def has_returned(self) -> bool:
        """Whether the method has raised `Return`."""
        return self.runner.attempt is not None and self.runner.attempt.returned is not None

    @property
    def has_ended(self) -> bool:
        return not self.execution.admitted

    def break_barriers(self) -> None:
        self.execution.inherited = self._inherited
        self.execution.break_barriers()


@functools.lru_cache(256)
def _loop_at(address: Address) -> bytes:
    return bytes(LoopAddress.pack(address._replace(actor=b""), None))
