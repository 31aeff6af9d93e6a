"""The public `propagate`, and `Propagation`, which reads and sets the context variables that travel with calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from .._parts import ProcessPart, parts
from .._wire.payloads import Payload
from .._wire.values import Picklers, restore

T = TypeVar("T")

Propagated: TypeAlias = tuple[tuple[Payload, Any], ...]
"""Pairs of a key and a value. The key is the encoded variable, from which another process can find its own."""

_UNSET = object()


class Propagation(ProcessPart):
    """This process's registry of propagated variables."""

    def __init__(self) -> None:
        self.variables: list[ContextVar[Any]] = []
        """The variables that have been given to `propagate` in this process."""
        self._decode: Callable[[Payload], ContextVar[Any]] = functools.cache(restore)

    def gather(self, inherited: Propagated) -> Propagated:
        """Return the current values of this process's propagated variables, and of those in `inherited`.

        `inherited` is what reached the running call, which is passed on. Variables that are not set are left out.
        """
        variables: Iterable[ContextVar[Any]] = self.variables
        if inherited:
            variables = dict.fromkeys([*variables, *[self._decode(key) for key, _ in inherited]])
        if not variables:
            return ()
        key_of = parts[Picklers].variable_key
        return tuple(
            [(key_of(variable), value) for variable in variables if (value := variable.get(_UNSET)) is not _UNSET]
        )

    def apply(self, propagated: Propagated) -> None:
        """Set the variables in the current context."""
        for key, value in propagated:
            self._decode(key).set(value)

    def variables_of(self, propagated: Propagated) -> list[ContextVar[Any]]:
        return [self._decode(key) for key, _ in propagated]

    def names(self, propagated: Propagated) -> str:
        """Return the variables' names, for an error message."""
        return ", ".join(repr(self._decode(key).name) for key, _ in propagated)


def propagate(variable: ContextVar[T]) -> ContextVar[T]:
    """From now on, send a context variable's value with every call and execution that this process starts.

    Every node of an execution then sees the caller's value, and so do the calls that those nodes make. Call `propagate`
    in the process that starts the work: actors pass on whatever reaches them. It cannot be undone.

    The value is read when the call or execution starts, or at each `.bind` in a graph whose function awaits. A variable
    that is not set then is not sent. Values are pickled each time, so keep them small.

    If a node sets the variable, the calls that it makes itself get the new value, while the graph's later nodes still
    get the caller's. A batch method serves many callers, so it finds their values in `asyncdag.current().batch`
    instead.

    Args:
        variable: The context variable. It may be defined in a module, a script or a notebook.

    Returns:
        The same variable, so that its definition can be wrapped in this call.

    Raises:
        TypeError: `variable` is not a `contextvars.ContextVar`.

    Example:
        ```python
        import contextvars

        import asyncdag

        REQUEST_ID = asyncdag.propagate(contextvars.ContextVar("REQUEST_ID"))


        class Worker(asyncdag.Actor):
            async def describe(self):
                return f"working on {REQUEST_ID.get()}"


        REQUEST_ID.set("request 7")
        print(await Worker.remote().describe())
        ```

        ```text
        working on request 7
        ```
    """
    if not isinstance(variable, ContextVar):
        raise TypeError(f"propagate takes a ContextVar, not {type(variable).__name__}.")
    if variable not in (variables := parts[Propagation].variables):
        variables.append(variable)
    return variable
