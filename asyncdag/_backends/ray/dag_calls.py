"""The callables that run a node of a Ray DAG, by making a plain Ray call from the caller's loop.

`dags.py` creates a `MethodCall` for a method of a plain Ray actor, and a `TaskCall` for a Ray task.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from ..._errors import RemoteTraceback
from ..._interfaces import Backend, Gone
from ..._parts import parts
from ..._wire import exceptions
from ..._wire.failures import Cause, Failure, Forwarded
from ..._wire.values import capture, restore
from .deaths import DEATH_ERRORS, reason
from .encoded_values import for_plain_actor
from .tasks import for_task, remote_function


@dataclass
class MethodCall:
    """Calls one method of a plain Ray actor. It raises `Gone` if the actor has died."""

    handle: ActorHandle
    method: str
    options: dict[str, object]

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self.handle, self.method).options(**self.options)
        return await _call(method, args, kwargs, for_plain_actor, Gone)


@dataclass
class TaskCall:
    """Runs a function as a Ray task. On the local backend, it runs a copy of the function on a thread instead."""

    function: Callable[..., Any]
    options: dict[str, Any]

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if parts[Backend].is_one_process:
            return await asyncio.to_thread(_run_here, restore(capture(self.function)), args, kwargs)
        options = dict(self.options)
        task = remote_function(self.function, options.pop("max_calls", None), options.get("num_returns", 1))
        return await _call(task.options(**options), args, kwargs, for_task, self._death)

    def _death(self, why: str) -> BaseException:
        return Forwarded(Failure(Cause.DIED, f"The worker of task {self.function.__name__} has died: {why}"))


def _run_here(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a task's function in this process, for the local backend."""
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # A future rejects `StopIteration` as its exception, and would never complete.
        raise RuntimeError(f"{function.__name__} raised StopIteration") from error


async def _call(
    callee: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    prepare: Callable[[object], object],
    death: Callable[[str], BaseException],
) -> Any:
    """Make a Ray call, and return its result or raise the callee's own exception. Cancelling cancels the Ray call.

    `prepare` converts each argument into what Ray is given. If the callee's process dies, `death` makes the exception
    to raise from Ray's explanation.
    """
    try:
        refs = callee.remote(*map(prepare, args), **{k: prepare(v) for k, v in kwargs.items()})
        return tuple([await ref for ref in refs]) if isinstance(refs, list) else await refs
    except asyncio.CancelledError:
        ray.cancel(refs[0] if isinstance(refs, list) else refs)
        raise
    # This clause comes first because a `RayTaskError` can also be an instance of a death error. In that case another
    # actor has died, and the callee has survived to pass on the error.
    except RayTaskError as error:
        cause = error.cause
        exceptions.set_attributes(cause, {"__cause__": RemoteTraceback(f"\n{error}")})
    except DEATH_ERRORS as error:
        raise death(reason(error)) from None
    try:
        raise cause
    finally:
        del cause  # Break a reference cycle: the exception's traceback holds this frame.
