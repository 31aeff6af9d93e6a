"""Finding the call that keeps killing its host, so that the calls which were only in flight beside it can succeed.

Those calls may come from other processes, so the host has to do the isolating. A call that has seen two deaths is a
*suspect*, and asks its host for admission before it is sent again. At first a host admits a few suspects at a time,
and after a further death one at a time. Only a death while a call is admitted alone counts against that call.

An admission expires, so that a suspect which waits for another cannot cause a deadlock.
"""

from __future__ import annotations

import asyncio
import time

_SUSPECT_DEATHS = 2
_COHORT = 32
_MAX_STRIKES = 2
_FIRST_SECONDS = 0.5
"""How long a first admission lasts. A call that outlasts one gets four times as long at the next."""


class Suspicion:
    """A caller's record of the deaths that one call has seen."""

    def __init__(self) -> None:
        self.deaths = self._strikes = 0
        self.seconds = _FIRST_SECONDS
        self._expires = 0.0

    @property
    def needs_admission(self) -> bool:
        return self.deaths >= _SUSPECT_DEATHS

    @property
    def goes_alone(self) -> bool:
        return self.deaths > _SUSPECT_DEATHS

    def note_admitted(self) -> None:
        self._expires = time.monotonic() + self.seconds

    def note_death(self) -> bool:
        """Record that the host has died while the call may have been running. Return whether the call is to blame."""
        if self.needs_admission and time.monotonic() > self._expires:
            self.seconds *= 4
        elif self.goes_alone:
            self._strikes += 1
        self.deaths += 1
        return self._strikes >= _MAX_STRIKES


class Suspects:
    """A host's admission of suspects."""

    def __init__(self) -> None:
        self._places = {False: asyncio.Semaphore(_COHORT), True: asyncio.Semaphore(1)}
        self._admitted: dict[str, tuple[asyncio.Semaphore, asyncio.TimerHandle]] = {}

    async def admit(self, call: str, alone: bool, seconds: float) -> None:
        await self._places[alone].acquire()
        self.release(call)  # An earlier admission may have gone unused.
        self._admitted[call] = self._places[alone], asyncio.get_running_loop().call_later(seconds, self.release, call)

    def release(self, call: str) -> None:
        if (admission := self._admitted.pop(call, None)) is not None:
            places, timer = admission
            places.release()
            timer.cancel()
