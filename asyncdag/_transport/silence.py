"""Noticing a link that has gone silent.

Each end's service thread sends the heartbeats, so a blocked loop is still heard. Each end's loop counts the beats that
it missed, so it blames nobody for the time that it was blocked itself.
"""

from __future__ import annotations

import anyio

from . import service, settings
from .dialling import Health, probe
from .links import SocketLink

BEAT_TICKS = 4
_BEAT_SECONDS = BEAT_TICKS * service.TICK_SECONDS
_PROBE_BEATS = 3


def check_silence(link: SocketLink) -> None:
    link.quiet_beats = 0 if link.heard else link.quiet_beats + 1
    link.heard = False
    overdue = (link.quiet_beats + 1) * _BEAT_SECONDS >= settings.silence_seconds()
    if link.address is None:
        # A caller may be suspended, or hold its GIL, for as long as it likes. Its machine must still answer.
        if overdue and link.pipe.is_unanswered():
            link.close()
    elif link.quiet_beats and (overdue or link.quiet_beats % _PROBE_BEATS == 0) and not link.probing:
        link.probing = True
        service.spawn(_investigate(link, overdue))


async def _investigate(link: SocketLink, overdue: bool) -> None:
    assert link.address is not None
    quiet = link.quiet_beats
    try:
        health = await probe(link.address, thorough=overdue)
        if health is Health.BUSY:
            link.heard = True
        elif health is Health.DEAD:
            link.pipe.cut()
        elif overdue:
            if health is Health.ANSWERING:  # it sent a heartbeat with its answer, which may have overtaken that
                await anyio.sleep(_BEAT_SECONDS)
            service.post(link.hub.loop, _close_if_still_quiet, link, quiet)
    finally:
        link.probing = False


def _close_if_still_quiet(link: SocketLink, quiet: int) -> None:
    if not link.heard and link.quiet_beats >= quiet:
        link.close()
