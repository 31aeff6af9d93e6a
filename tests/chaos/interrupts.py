"""Raising in the middle of a send, as a signal handler would. Each interrupt has a number, by which it is known."""

import asyncio
import concurrent.futures
import contextlib
import re
import traceback
from unittest import mock

import asyncdag
from asyncdag._state import client
from asyncdag._transport import service
from asyncdag._transport.shm.detacher import Detacher
from asyncdag._transport.shm.segments import Segment
from asyncdag._transport.sockets.pipe import Pipe
from asyncdag._transport.sockets.socket_link import SocketLink
from asyncdag._wire.messages import ITEM, PUT, SKIP

_TRAFFIC_SECONDS = 20


class Interrupt(Exception):
    pass


def number_in(text):
    """Return the number of the interrupt that a text names, or `None`."""
    match = re.search(r"interrupt #(\d+)", text)
    return match and int(match[1])


def _has_value(kind, fields):
    return kind in (PUT, ITEM) and fields[-1] is not SKIP


def _queueing(strike):
    """Before a value's message is queued, when those of the same attempt on other edges may have been."""
    send = SocketLink.send_fields

    def interrupted(link, kind, fields, *small):
        if _has_value(kind, fields):
            strike()
        send(link, kind, fields, *small)

    return [mock.patch.object(SocketLink, "send_fields", interrupted)]


def _detaching(strike):
    """As `_queueing`, for a large value."""
    detach = Detacher.detach

    def interrupted(detacher, kind, fields):
        if _has_value(kind, fields):
            strike()
        return detach(detacher, kind, fields)

    return [mock.patch.object(Detacher, "detach", interrupted)]


def _copying(strike):
    """When half of a large value is in shared memory."""
    write = Segment.write

    def interrupted(segment, at, subgraph):
        half = len(subgraph) // 2
        write(segment, at, subgraph[:half])
        if half > 1024:
            strike()
        write(segment, at + half, subgraph[half:])

    return [mock.patch.object(Segment, "write", interrupted)]


def _writing(strike):
    """When half of a frame is on the socket, in a write that follows the queueing of a value."""
    send, flush, loaded = SocketLink.send_fields, Pipe.flush, set()

    def note(link, kind, fields, *small):
        if _has_value(kind, fields):
            loaded.add(link.pipe)
        send(link, kind, fields, *small)

    def half_and_then_the_rest(pipe, writes):
        head = pipe.backlog[0]
        yield pipe.socket.send(head[: len(head) // 2])
        strike()
        yield from writes

    def interrupted(pipe):
        if pipe not in loaded or pipe.secure or service.is_here() or _in_a_state_call():
            return flush(pipe)
        loaded.discard(pipe)
        with pipe.lock, mock.patch.object(pipe, "_writes", half_and_then_the_rest(pipe, pipe._writes)):
            return flush(pipe)

    return [mock.patch.object(SocketLink, "send_fields", note), mock.patch.object(Pipe, "flush", interrupted)]


def _in_a_state_call():
    """The driver audits effects by such calls, which are no execution's and so must not fail."""
    return any(frame.f_code.co_filename == client.__file__ for frame, _ in traceback.walk_stack(None))


# Compiled code runs no signal handler, so it can be interrupted only where it calls interpreted code.
POINTS = {"detaching": _detaching, "copying": _copying}
if not asyncdag.compiled:
    POINTS |= {"queueing": _queueing, "writing": _writing}


async def interrupt_a_send(number, point, spared):
    """Let `spared` sends of this process pass a point, and raise in the next. Return whether there was one."""
    chances, struck = iter(range(spared, -1, -1)), concurrent.futures.Future()

    def strike():
        if next(chances, None) == 0:
            struck.set_result(None)
            raise Interrupt(f"interrupt #{number}, while {point}")

    with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
        for patch in POINTS[point](strike):
            stack.enter_context(patch)
        await asyncio.wait_for(service.wait(struck), _TRAFFIC_SECONDS)
    return struck.done()
