"""Seeing what a process leaves for the cycle collector. Actors run these functions too."""

import asyncio
import collections
import gc
import types

from asyncdag._api.graphs.mapper import Mapper
from asyncdag._engine.deployments.attempt import Attempt
from asyncdag._engine.dynamic.scheduler import Scheduler
from asyncdag._engine.execution import Execution
from asyncdag._runtime.context import Activity
from asyncdag._runtime.streams import Inbox
from asyncdag._state.request import Request

_OF_A_REQUEST = BaseException, Activity, Scheduler, Attempt, Execution, Inbox, Mapper, Request
"""Whatever belongs to one request leads to one of these. Links and installed plans belong to none."""


class Cargo:
    """Stands for what a request holds, such as a tensor on a GPU."""


def begin():
    """Turn the collector off, and hide from it all that exists now."""
    gc.disable()
    gc.freeze()


def count_cargo():
    return sum(type(thing).__name__ == "Cargo" for thing in gc.get_objects())


def end():
    """Turn the collector on. Return the exceptions and the parts of requests that it finds, and then the frames."""
    if gc.isenabled():  # On the local backend, one process is asked several times.
        return {}
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        found = [*filter(None, map(_name, gc.garbage))]
        frames = [thing.f_code.co_qualname for thing in gc.garbage if type(thing) is types.FrameType]
        return dict(collections.Counter(found + frames)) if found else {}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()


def _name(thing):
    cls = type(thing)
    if cls is asyncio.CancelledError:
        return None  # An actor that ends leaves some, from anyio. A request's would hold the request's other parts.
    return cls.__name__ if issubclass(cls, _OF_A_REQUEST) or cls.__name__ == "Cargo" else None
