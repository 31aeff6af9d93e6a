"""Graphs of coroutine methods on Ray's asyncio actors, joined by direct links."""

from ._actor.context import current, persist
from ._actor.propagation import propagate
from ._actor.scattering import scatter
from ._caller.awaiting.nodes import resolve
from ._caller.graphs.compiling import compile
from ._caller.graphs.graphs import Graph
from ._caller.graphs.metering import enable_prometheus
from ._caller.handles.actors import Actor
from ._caller.handles.handles import get_actor, kill, pool, stop
from ._caller.handles.methods import batch, method
from ._caller.handles.replicas import replicas
from ._errors import (
    ActorDiedError,
    BrokenStateError,
    CompileError,
    Error,
    GraphClosedError,
    LinkLostError,
    OverloadedError,
    RecoveryFailed,
    Return,
)
from ._mesh.launching import mesh
from ._mesh.ranks import current_mesh
from ._observe.telemetry import enable_opentelemetry
from ._session import init, run, shutdown
from ._state.guards import when
from ._state.index import IncrementalIndex
from ._state.proxies import current_state, open_state
from ._transport.empty import empty

__all__ = [
    "Actor",
    "ActorDiedError",
    "BrokenStateError",
    "CompileError",
    "Error",
    "Graph",
    "GraphClosedError",
    "IncrementalIndex",
    "LinkLostError",
    "OverloadedError",
    "RecoveryFailed",
    "Return",
    "batch",
    "compile",
    "current",
    "current_mesh",
    "current_state",
    "empty",
    "enable_opentelemetry",
    "enable_prometheus",
    "get_actor",
    "init",
    "kill",
    "mesh",
    "method",
    "open_state",
    "persist",
    "pool",
    "propagate",
    "replicas",
    "resolve",
    "run",
    "scatter",
    "shutdown",
    "stop",
    "when",
]
