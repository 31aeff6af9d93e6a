"""Finding the call that keeps killing its host, so that the calls which were only in flight beside it can succeed.

Those calls may come from other processes, so the host has to do the isolating. A call that has seen two deaths is a
*suspect*, and asks its host for admission before it is sent again. At first a host admits a few suspects at a time,
and after a further death one at a time. Only a death while a call is admitted alone counts against that call. For
such an admission the host lets its running calls end, and starts no others but those that keyed actors make.

An admission expires, so that a suspect which waits for another cannot cause a deadlock.
"""

from __future__ import annotations

import asyncio
import contextlib
import time

from .residents import Residents

_SUSPECT_DEATHS = 2
_COHORT = 32
_POLL_SECONDS = 0.01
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

    def note_admitted(self, is_isolated: bool) -> None:
        """An admission for which the host could not isolate the call counts as one that has expired."""
        self._expires = time.monotonic() + self.seconds if is_isolated else 0.0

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

    def __init__(self, residents: Residents) -> None:
        self.alone: str | None = None
        """The call for which the others are being held back."""
        self._residents = residents
        self._places = {False: asyncio.Semaphore(_COHORT), True: asyncio.Semaphore(1)}
        self._admitted: dict[str, tuple[asyncio.Semaphore, asyncio.TimerHandle]] = {}
        self._released = asyncio.Event()

    async def admit(self, call: str, alone: bool, seconds: float) -> bool:
        """Wait until a suspect may be sent. Return `False` if it is to go alone, but other calls are still running."""
        self.release(call)  # An earlier admission may have gone unused.
        await self._places[alone].acquire()
        if alone:
            self.alone, self._released = call, asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not self._residents.is_quiet:
                        await asyncio.sleep(_POLL_SECONDS)
        self.release(call)
        self._admitted[call] = self._places[alone], asyncio.get_running_loop().call_later(seconds, self.release, call)
        return not alone or self._residents.is_quiet

    async def hold_back(self, call: str) -> None:
        """Wait until no other call is admitted alone."""
        while self.alone not in (None, call):
            await self._released.wait()

    def release(self, call: str) -> None:
        if (admission := self._admitted.pop(call, None)) is not None:
            places, timer = admission
            if places is self._places[True]:
                self.alone = None
                self._released.set()
            places.release()
            timer.cancel()
