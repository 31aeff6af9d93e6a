"""Noticing a link that has gone silent.

Each end's service thread sends the heartbeats, so a blocked loop is still heard. Each end's loop counts the beats that
it missed, so it blames nobody for the time that it was blocked itself.
"""

from __future__ import annotations

import anyio

from .._protocol.addresses import Address
from . import service, settings
from .dialling import Health, probe
from .sockets import SocketLink

BEAT_TICKS = 4
_BEAT_SECONDS = BEAT_TICKS * service.TICK_SECONDS
_PROBE_BEATS = 3


class SilenceWatch:
    def __init__(self, link: SocketLink) -> None:
        self._link = link
        self._quiet_beats = 0
        self.probing = False

    def check(self) -> None:
        """Is called on the link's loop, once for each beat."""
        link = self._link
        quiet = self._quiet_beats = 0 if link.heard else self._quiet_beats + 1
        link.heard = False
        overdue = (quiet + 1) * _BEAT_SECONDS >= settings.silence_seconds()
        if link.address is None:
            # A caller may be suspended, or hold its GIL, for as long as it likes. Its machine must still answer.
            if overdue and link.open and link.pipe.is_unanswered():
                link.close()
        elif quiet and (overdue or quiet % _PROBE_BEATS == 0) and not self.probing:
            service.start(self._investigate(link.address, quiet, overdue))
            self.probing = True

    async def _investigate(self, address: Address, quiet: int, overdue: bool) -> None:
        link = self._link
        try:
            health = await probe(address, thorough=overdue)
            if health is Health.BUSY:
                link.heard = True
            elif health is Health.DEAD:
                link.pipe.cut()
            elif overdue:
                if health is Health.ANSWERING:  # it sent a heartbeat with its answer, which may have overtaken that
                    await anyio.sleep(_BEAT_SECONDS)
                service.post(link.loop, self._close_if_still_quiet, quiet)
        finally:
            service.post(link.loop, setattr, self, "probing", False)

    def _close_if_still_quiet(self, quiet: int) -> None:
        if not self._link.heard and self._quiet_beats >= quiet:
            self._link.close()
