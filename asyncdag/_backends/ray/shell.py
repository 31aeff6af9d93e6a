"""`Shell`, the Ray actor that hosts an asyncdag actor.

Each actor class gets its own subclass of `Shell` from `shell_class`. `RayRef` refers to the methods `ask`, `call`,
`exit` and `describe` by their names, as strings.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping

import ray
from ray.exceptions import AsyncioActorExit, RayError

from ..._interfaces import ActorConfig
from ..._parts import parts
from ..._plan.specs import ActorSpec
from ..._transport import service
from ..._wire.payloads import Payload, own
from ..._worker.actor_process import ActorProcess
from ..._worker.arguments import with_values
from . import cluster, private
from .actor_ref import CONTROL_GROUP, ControlCalls, RayRef
from .callers import Callers, CallPosition
from .encoded_values import EncodedValue, encode_in_place
from .group_loops import run_forgotten_loops

_NO_LIMIT = 2**31 - 1
"""The concurrency limit that Ray is given. Our loops enforce the user's limits, and Ray's would delay our own calls."""
_STOP_SECONDS = 5.0
"""How long a stopping actor waits for its calls or its lifespans to finish."""
_DROP_POLL_SECONDS = 0.5
_MAX_LABEL = 200


class Shell:
    """Base class of the Ray actors. It runs one incarnation's `ActorProcess` on the event loops that Ray creates."""

    _label = ""

    def __init__(self, prepare: Callable[[], object], config: ActorConfig, *values: object) -> None:
        """Construct the user's actor. Ray has resolved `config.references`, and `values` holds the results."""
        _set_up(prepare, config.settings)
        if isinstance(config.recipe, ray.ObjectRef):
            config = config._replace(recipe=config.recipe.future().result())
        if values:
            config = config._replace(recipe=own(with_values(config.recipe, config.references, values)))
        run_forgotten_loops([private.group_loop_and_thread(group) for group in _groups(config.spec)])
        self._calls: set[asyncio.Task[object]] = set()
        ref = RayRef(ray.get_runtime_context().current_actor)
        restarts = service.spawn(ref.restarts()).result() if config.spec.restarts else 0
        self._process = ActorProcess(config, ref, _exit, restarts)
        self._process.construct()
        self._adopt(None)
        self._label = _label(self._process.loops[None].resources.actor.instance)
        for group in config.spec.limits:
            if group is not None:
                service.post(private.group_loop(group), self._adopt, group)
        service.tickers().add(self._check_loops)
        service.start(self._stop_when_dropped())

    def __repr__(self) -> str:
        """Return the prefix that Ray puts on each line that the actor prints. Ray reads it after `__init__`."""
        return self._label or type(self).__name__

    def __ray_shutdown__(self) -> None:
        """Ray calls this as the actor exits in an orderly way."""
        cluster.withdraw_address(self._process.ref.id)

    def _check_loops(self) -> None:
        """End the process if one of the actor's loops has stopped unexpectedly.

        `sys.exit()` in a task ends only that loop's thread, which would leave the loop's callers waiting for ever.
        """
        if (
            any(not loop.resources.loop.is_running() for loop in list(self._process.loops.values()))
            and not self._process.is_stopping
        ):
            print(
                f"A loop of {self._process.spec.name} has ended, and so must its process.", file=sys.stderr, flush=True
            )
            os._exit(1)

    async def _stop_when_dropped(self) -> None:
        """Start an orderly stop once Ray has marked this actor as dead, which it does when the last handle is dropped.

        Ray normally starts the stop itself, by stopping the loops (see `_adopt`). But first it waits for this process's
        outgoing Ray calls to end, and it kills the process if they do not. A long poll, such as the one that a mesh's
        rank 0 makes to each other rank, never ends, so the lifespans would never be exited. Therefore, while any
        control call stays open for a whole polling interval, ask the GCS whether this actor is dead.
        """
        process, control_calls = self._process, parts[ControlCalls].open
        while not process.is_stopping:
            earlier = control_calls.copy()
            await asyncio.sleep(_DROP_POLL_SECONDS)
            with contextlib.suppress(RayError):  # The GCS is unreachable.
                if (
                    earlier & control_calls
                    and not process.is_stopping
                    and await private.is_recorded_dead(process.ref.id)
                ):
                    process.begin_stop()

    def _adopt(self, group: str | None) -> None:
        """Make the running loop the loop of `group`, and delay Ray's stopping of it until the lifespans have ended."""
        self._process.adopt(group)
        # When the last handle is dropped, Ray stops each loop before it runs the actor's shutdown hook. A lifespan
        # needs a running loop in order to exit, so intercept `loop.stop`.
        loop = asyncio.get_running_loop()
        stop = loop.stop

        def stop_in_order() -> None:
            self._process.begin_stop()
            self._process.stopped.add_done_callback(lambda _: service.post(loop, stop))
            loop.call_later(_STOP_SECONDS, stop)

        loop.stop = stop_in_order  # type: ignore[method-assign]

    async def ask(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> object:
        """Serve a control call."""
        return await function(self._process, *args)

    async def call(
        self,
        function: Callable[..., Awaitable[Payload]],
        args: tuple[object, ...],
        position: CallPosition | None,
        *values: object,
    ) -> EncodedValue:
        """Serve a `.remote()` call.

        `position` is `None` if the call need not keep its order. `values` are the values of the call's top-level
        references, which Ray has resolved.
        """
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        del task  # Break a reference cycle: the task will hold the exception, whose traceback holds this frame.
        try:
            if position is None:
                return EncodedValue(await function(self._process, None, values, *args))
            with parts[Callers].arrive(self._process, position) as ticket:
                return EncodedValue(await function(self._process, ticket, values, *args))
        except Exception as error:
            encode_in_place(error)
            raise

    async def exit(self) -> None:
        """End the actor permanently, after a bounded wait for the `.remote()` calls that are still running."""
        if self._calls:  # Ray would fail unfinished calls with the actor's death.
            await asyncio.wait(self._calls, timeout=_STOP_SECONDS)
        ray.actor.exit_actor()


class EarlySetUp:
    """Sets up the actor's process as a side effect of being unpickled, and then unpickles as `prepare`.

    Ray unpickles the constructor's arguments in order, before it calls `Shell.__init__`. The value of a reference among
    them may need a session, or a module that only the Ray driver has. Passing this object as the first argument makes
    both available in time.
    """

    def __init__(self, prepare: Callable[[], object], settings: Mapping[str, str]) -> None:
        self._arguments = prepare, settings

    def __reduce__(self) -> tuple[object, ...]:
        return _set_up, self._arguments


def _set_up(prepare: Callable[[], object], settings: Mapping[str, str]) -> Callable[[], object]:
    """Put the creator's settings in the environment, unless they are set already, and start this process's session."""
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    prepare()
    return prepare


def _label(instance: object) -> str:
    """Return the instance's `repr` as one short line, or `""` if its class defines none or the `repr` raises."""
    if instance is None or type(instance).__repr__ is object.__repr__:
        return ""
    try:
        return " ".join(repr(instance)[:_MAX_LABEL].split()).encode(errors="backslashreplace").decode()
    except Exception:  # The `repr` may need an attribute that only the lifespan sets.
        return ""


def _exit() -> None:
    """Tell Ray to end this actor, from outside a Ray call, where nothing would catch the exception that Ray raises."""
    with contextlib.suppress(AsyncioActorExit):
        ray.actor.exit_actor()


def shell_class(spec: ActorSpec) -> ray.actor.ActorClass:
    """Return the Ray actor class that hosts actors with this spec."""
    return _shell_class(pickle.dumps(spec))


@functools.lru_cache(maxsize=256)
def _shell_class(pickled: bytes) -> ray.actor.ActorClass:
    """Make a Ray actor class that has the user's class name, so that Ray's tables and logs show that name."""
    spec: ActorSpec = pickle.loads(pickled)

    # A Ray handle carries its methods' signatures. With the spec as a default value, any holder of a handle can read
    # the spec, even while the actor is still starting.
    async def describe(self: Shell, asyncdag_spec: bytes = pickled) -> bytes:
        return asyncdag_spec

    cls = type(spec.name, (Shell,), {"describe": describe, "__module__": cluster.SHELL_MODULE})
    return ray.remote(concurrency_groups=dict.fromkeys(_groups(spec), _NO_LIMIT), max_concurrency=_NO_LIMIT)(cls)


def _groups(spec: ActorSpec) -> list[str]:
    """Return the names of the Ray actor's concurrency groups."""
    return [group for group in (*spec.limits, CONTROL_GROUP) if group is not None]
