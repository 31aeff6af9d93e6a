"""The Ray task that runs the function of a task node, which is a node made by `some_ray_function.bind(...)`.

The function, its arguments and its result or exception go through asyncdag's pickler, as an actor's values do. Ray's
own pickler would drop the fields of enum members and copy the objects that the script imported, and unpickling a result
would overwrite the caller's own class with a copy.

The worker starts no asyncdag session, because Ray may reuse that worker for unrelated tasks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError
from ray.remote_function import RemoteFunction

from ..._parts import parts
from ..._wire.exceptions import set_attributes
from ..._wire.failures import unsendable
from ..._wire.payloads import Payload, own
from ..._wire.values import capture, restore
from .child_processes import share_main_module
from .encoded_values import EncodedValue
from .pickler import Pickler
from .sources import SourceSharing


class _EncodedArgument(NamedTuple):
    """An argument that stays encoded until the task runs, by which time the worker can import the script's modules."""

    payload: Payload


def for_task(argument: object) -> object:
    """Encode one argument of a task. A top-level `ObjectRef` is left as it is, so that Ray resolves it."""
    return argument if type(argument) is ray.ObjectRef else _EncodedArgument(capture(argument))


def _decode_argument(argument: object) -> object:
    return restore(argument.payload) if type(argument) is _EncodedArgument else argument


def _encoded(value: object) -> EncodedValue:
    """Encode a value with a new pickler, since a task's worker has no session and so no idle picklers."""
    return EncodedValue(own(Pickler().encode(value, False)))


class _TaskBody:
    """A task's encoded function, and the code that runs it. A worker decodes the function on its first call."""

    __slots__ = ("_count", "_function", "_name", "_payload")

    def __init__(self, name: str, payload: Payload, count: int) -> None:
        self._name = name
        self._payload = payload
        self._count = count
        """The task's `num_returns`."""
        self._function: Callable[..., Any] | None = None

    def run(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        try:
            if self._function is None:
                parts[SourceSharing].join()
                share_main_module()
                self._function = restore(self._payload)
            result = self._function(*map(_decode_argument, args), **{k: _decode_argument(v) for k, v in kwargs.items()})
            return self._output(result) if self._count == 1 else [*map(self._output, result)]
        except RayTaskError:  # This comes from a nested Ray call, and Ray passes its cause on to the caller.
            raise
        except BaseException as error:
            with contextlib.suppress(Exception):
                # Make Ray pickle this one exception with our pickler.
                reduction = _encoded(error).__reduce__()
                set_attributes(error, {"__reduce_ex__": lambda protocol: reduction})
            raise

    def _output(self, result: object) -> EncodedValue:
        try:
            return _encoded(result)
        except Exception as error:
            raise unsendable(f"The result of {self._name}", error) from error


@functools.lru_cache(maxsize=256)
def remote_function(function: Callable[..., Any], max_calls: object, count: int) -> RemoteFunction:
    """Return the Ray remote function that runs `function`, which returns `count` values.

    The result is cached, because each `ray.remote` stores another copy of the function with the job. `max_calls` has to
    be given here, because Ray's `.options()` rejects it.
    """
    try:
        body = _TaskBody(function.__name__, capture(function), count)
    except Exception as error:
        raise unsendable(f"The task {function.__name__}", error) from error

    def task(*args: Any, **kwargs: Any) -> Any:
        return body.run(args, kwargs)

    # `functools.wraps` would also set `__wrapped__`, which Ray would then pickle with its own pickler.
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(task, name, getattr(function, name))
    return ray.remote(max_calls=max_calls)(task) if max_calls else ray.remote(task)
