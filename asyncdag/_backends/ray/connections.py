"""An identifier for this process's connection to Ray.

A program can shut Ray down and initialise it again. Comparing identifiers shows whether a handle or an `ObjectRef`
belongs to the current connection.
"""

from __future__ import annotations

from typing import TypeAlias

import ray

RayConnection: TypeAlias = tuple[str, str]
"""The process's Ray node id and worker id. The worker id is not enough: a Ray driver's repeats in each new cluster."""


def connection() -> RayConnection | None:
    """Return the identifier of this process's connection, or `None` if Ray is not initialised."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()
