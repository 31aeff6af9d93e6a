"""The Ray actor that an asyncdag actor lives in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Awaitable, Callable

import ray
from ray.exceptions import AsyncioActorExit

from ..._actor.processes import ActorProcess
from ..._codec.payloads import Payload
from ..._graph.specs import ActorSpec
from ..._interfaces import ActorConfig
from ..._transport import service
from . import private
from .pickling import Encoded, encode_in_place
from .references import CONTROL, RayRef

_NO_LIMIT = 2**31 - 1  # the user's limits are enforced by our loops; Ray's would hold up our own calls
_STOP_SECONDS = 5.0
_MAX_LABEL = 200


class Shell:
    _label = ""

    def __init__(self, prepare: Callable[[], object], config: ActorConfig) -> None:
        for name, value in config.settings.items():
            os.environ.setdefault(name, value)
        prepare()
        if isinstance(config.recipe, ray.ObjectRef):
            config = config._replace(recipe=config.recipe.future().result())
        self._calls: set[asyncio.Task[object]] = set()
        handle = ray.get_runtime_context().current_actor
        self._process = ActorProcess(config, RayRef(handle), _exit)
        self._process.construct()
        self._adopt(None)
        self._label = _label(self._process.loops[None].resources.actor.instance)
        for group in config.spec.limits:
            if group is not None:
                service.post(private.group_loop(group), self._adopt, group)
        service.tickers().add(self._check_loops)

    def __repr__(self) -> str:
        """Ray asks for this after `__init__`, and puts it before each line that the actor prints."""
        return self._label or type(self).__name__

    def _check_loops(self) -> None:
        """`sys.exit()` in a task ends only its loop's thread, and would leave that loop's callers waiting for ever."""
        if (
            any(not loop.resources.loop.is_running() for loop in list(self._process.loops.values()))
            and not self._process.is_stopping
        ):
            print(
                f"A loop of {self._process.spec.name} has ended, and so must its process.", file=sys.stderr, flush=True
            )
            os._exit(1)

    def _adopt(self, group: str | None) -> None:
        self._process.adopt(group)
        # When the last handle goes, Ray stops each loop and only then runs its hook. Lifespans need their loops.
        loop = asyncio.get_running_loop()
        stop = loop.stop

        def stop_in_order() -> None:
            self._process.begin_stop()
            self._process.stopped.add_done_callback(lambda _: service.post(loop, stop))
            loop.call_later(_STOP_SECONDS, stop)

        loop.stop = stop_in_order  # type: ignore[method-assign]

    async def ask(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> object:
        return await function(self._process, *args)

    async def call(self, function: Callable[..., Awaitable[Payload]], args: tuple[object, ...]) -> Encoded:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            return Encoded(await function(self._process, *args))
        except Exception as error:
            encode_in_place(error)
            raise

    async def exit(self) -> None:
        if self._calls:  # Ray would answer them with the actor's death
            await asyncio.wait(self._calls, timeout=_STOP_SECONDS)
        ray.actor.exit_actor()


def _label(instance: object) -> str:
    """Return an object's own `repr`, if it has one that works, as one short line."""
    if instance is None or type(instance).__repr__ is object.__repr__:
        return ""
    try:
        return " ".join(repr(instance)[:_MAX_LABEL].split()).encode(errors="backslashreplace").decode()
    except Exception:  # it may need what only the lifespan sets
        return ""


def _exit() -> None:
    with contextlib.suppress(AsyncioActorExit):
        ray.actor.exit_actor()


def shell_class(spec: ActorSpec) -> ray.actor.ActorClass:
    return _shell_class(pickle.dumps(spec))


@functools.lru_cache(maxsize=256)
def _shell_class(pickled: bytes) -> ray.actor.ActorClass:
    """Make a Ray class with the user's class name, so that Ray's tables and logs show that."""
    spec: ActorSpec = pickle.loads(pickled)

    # Every handle knows its methods' signatures, so it can tell the spec while the actor is still starting.
    async def describe(self: Shell, asyncdag_spec: bytes = pickled) -> bytes:
        return asyncdag_spec

    cls = type(spec.name, (Shell,), {"describe": describe, "__module__": "asyncdag.actors"})
    groups = {group: _NO_LIMIT for group in (*spec.limits, CONTROL) if group is not None}
    return ray.remote(concurrency_groups=groups, max_concurrency=_NO_LIMIT)(cls)
