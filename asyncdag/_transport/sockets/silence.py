"""`SilenceWatch`, which closes a link whose peer has stopped sending heartbeats.

The service thread at each end sends the heartbeats, so a peer whose loop is blocked is still heard. The missed
heartbeats are counted on the link's own loop, so time in which that loop was blocked is not held against the peer.
"""

from __future__ import annotations

import anyio

from ..._wire.addresses import Address
from .. import service, settings
from .dialler import Health, probe
from .socket_link import SocketLink

BEAT_TICKS = 4
"""How many ticks of the service loop pass between heartbeats."""
_BEAT_SECONDS = BEAT_TICKS * service.TICK_SECONDS
_PROBE_BEATS = 3
"""The dialling end probes the actor each time that this many more heartbeats have been missed."""


class SilenceWatch:
    """Counts the heartbeats that one link has missed, and decides when the link is lost.

    The two ends differ. The dialling end can probe the actor through the backend, to tell a dead actor from a busy one.
    The listening end cannot probe its caller, and gives up only if the caller's machine does not answer TCP either.
    """

    def __init__(self, link: SocketLink) -> None:
        self._link = link
        self._quiet_beats = 0
        self.probing = False

    def check(self) -> None:
        """Count one heartbeat interval, and act on a silence. The hub calls this method on the link's loop."""
        link = self._link
        quiet = self._quiet_beats = 0 if link.heard else self._quiet_beats + 1
        link.heard = False
        overdue = (quiet + 1) * _BEAT_SECONDS >= settings.silence_seconds()
        if link.address is None:
            # A caller may be suspended, or hold its GIL, for any length of time, but its kernel must still answer.
            if overdue and link.open and link.pipe.is_unanswered():
                link.close()
        elif quiet and (overdue or quiet % _PROBE_BEATS == 0) and not self.probing:
            service.start(self._investigate(link.address, quiet, overdue))
            self.probing = True

    async def _investigate(self, address: Address, quiet: int, overdue: bool) -> None:
        """On the service loop, probe the actor. End the link if the actor is dead, or is overdue and not just busy."""
        link = self._link
        try:
            health = await probe(address, thorough=overdue)
            if health is Health.BUSY:
                link.heard = True
            elif health is Health.DEAD:
                link.pipe.cut()
            elif overdue:
                # The actor sent a heartbeat when it answered the probe. Give the heartbeat time to arrive.
                if health is Health.ANSWERING:
                    await anyio.sleep(_BEAT_SECONDS)
                service.post(link.loop, self._close_if_still_quiet, quiet)
        finally:
            service.post(link.loop, setattr, self, "probing", False)

    def _close_if_still_quiet(self, quiet: int) -> None:
        """Close the link, unless something has arrived since the probe began."""
        if not self._link.heard and self._quiet_beats >= quiet:
            self._link.close()
