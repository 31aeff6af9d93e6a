"""`travelling_variables`, which lists the context variables that a node captures at its `.bind`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._parts import parts
from .context import CURRENT, OPEN_SCOPE
from .propagation import Propagation


def travelling_variables() -> list[ContextVar[Any]]:
    """Return `OPEN_SCOPE`, the variables that this process propagates, and those that reached the running call."""
    propagation, activity = parts[Propagation], CURRENT.get()
    return [OPEN_SCOPE, *propagation.variables, *propagation.variables_of(activity.propagated if activity else ())]
