"""Graphs of coroutine methods on Ray's asyncio actors, joined by direct links.

Derive a class from `Actor`, start it with `.remote()`, and await its methods. To chain methods, bind them in a function
and `compile` that function. Values then go straight from actor to actor, and Ray only starts and places the actors.

```python
import asyncdag


class Text(asyncdag.Actor):
    async def split(self, text):
        return text.split()

    async def count(self, words):
        return len(words)


first, second = Text.remote(), Text.remote()
async with asyncdag.compile(lambda text: second.count.bind(first.split.bind(text))) as graph:
    print(await graph.execute("one two three"))
```

```text
3
```

A *node* is one bound method call in a graph. An *execution* is one `graph.execute`, and an *attempt* is one try at an
execution. A *call* is one run of a method, on a *loop*: an actor's default event loop, or a concurrency group's. A
*link* connects two loops. A *scope* holds the remote objects that some executions share (see `open_state`).

- Starting and ending: `run`, `init`, `shutdown`.
- Actors: `Actor`, `method`, `batch`, `get_actor`, `stop`, `kill`, and `empty` for large arrays.
- Several actors as one: `pool` and `replicas` (a call runs on one of them), or `mesh`, `scatter` and `current_mesh` (a
  call runs on all of them).
- Graphs: `compile`, `Graph`, `resolve`, `Return`.
- Durable runs: `open_store`, `Store`, `DurableGraph`, `Run`, and inside a run `receive` and `record`.
- Keyed actors, whose state is in a store: `keyed`, `KeyedActors`.
- The running call's context: `current`, `persist`, `propagate`.
- Shared state: `open_state`, `current_state`, `when`, `IncrementalIndex`.
- Monitoring: `snapshot`, `enable_prometheus`, `enable_opentelemetry`, and `compiled`, which tells whether the C
  extensions run.
- Errors: `Error` and its subclasses. A method's own exception is raised as itself.

**For a reader of the source.** Every module but `pytest_plugin` is private. Each layer imports only those that are
listed before it, and each package's `__init__.py` explains its model.

- `_errors`, `_loader`, `_parts`, `_weak`: exceptions, the choice of compiled or interpreted modules, the registry of
  the process's mutable state, and a table of weak references.
- `_wire`: how values, failures and messages are encoded, and flow control. It does no I/O.
- `_plan`: traces a function into a plan, which is a checked graph as data. It does no I/O.
- `_interfaces`: what the other layers need of a backend.
- `_transport`: links, over sockets, with shared memory for large buffers.
- `_runtime`: what both callers and actors run: edges, concurrency limits, streams and the running call's context.
- `_worker`: the inside of an actor: its loops, calls and batches.
- `_observe`: diagrams, statistics and traces.
- `_backends`: Ray, and the local backend, which runs actors on threads.
- `_engine`: the caller's side: executions, attempts and recovery from faults.
- `_snapshot`: what every actor of a cluster is doing, and which call waits for which.
- `_pool`: a pool's members, and the choice among them.
- `_store`, `_durable`: a database with leases, and the runs that are replayed from it.
- `_api`: the objects that users hold: actor classes, handles and graphs. Start reading here, and go on to `_engine`,
  whose docstring follows one execution and one retry.
- `_mesh`, `_state`, `_keyed`: meshes, remote objects, and keyed actors.
- `_session`: `init` and `shutdown`, which create and destroy the state of all the other layers.
- `_cli`: the `asyncdag` command.
"""

from ._loader import compiled  # isort: skip
from typing import TYPE_CHECKING

from ._api.actor import Actor
from ._api.decorators import batch, method
from ._api.graphs.compiler import compile
from ._api.graphs.graph import Graph
from ._api.graphs.metrics import enable_prometheus
from ._api.handle_functions import get_actor, kill, pool, stop
from ._api.replicas import replicas
from ._engine.dynamic.nodes import resolve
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
from ._mesh.launcher import mesh
from ._mesh.ranks import current_mesh
from ._observe.telemetry import enable_opentelemetry
from ._runtime.context import current, persist
from ._runtime.propagation import propagate
from ._session import init, run, shutdown
from ._snapshot.survey import snapshot
from ._state.guards import when
from ._state.index import IncrementalIndex
from ._state.proxy import current_state, open_state
from ._transport.shm.empty import empty
from ._worker.scatter import scatter

if TYPE_CHECKING:
    from ._api.graphs.durable_graph import DurableGraph
    from ._durable.primitives import receive, record
    from ._durable.run import Run
    from ._keyed.keyed import keyed
    from ._keyed.keyed_actors import KeyedActors
    from ._store.store import Store, open_store
else:
    # These are imported on first use, so that a program without a store pays nothing for them.
    _LAZY = {
        "DurableGraph": "._api.graphs.durable_graph",
        "KeyedActors": "._keyed.keyed_actors",
        "Run": "._durable.run",
        "Store": "._store.store",
        "keyed": "._keyed.keyed",
        "open_store": "._store.store",
        "receive": "._durable.primitives",
        "record": "._durable.primitives",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


del TYPE_CHECKING

__all__ = [
    "Actor",
    "ActorDiedError",
    "BrokenStateError",
    "CompileError",
    "DurableGraph",
    "Error",
    "Graph",
    "GraphClosedError",
    "IncrementalIndex",
    "KeyedActors",
    "LinkLostError",
    "OverloadedError",
    "RecoveryFailed",
    "Return",
    "Run",
    "Store",
    "batch",
    "compile",
    "compiled",
    "current",
    "current_mesh",
    "current_state",
    "empty",
    "enable_opentelemetry",
    "enable_prometheus",
    "get_actor",
    "init",
    "keyed",
    "kill",
    "mesh",
    "method",
    "open_state",
    "open_store",
    "persist",
    "pool",
    "propagate",
    "receive",
    "record",
    "replicas",
    "resolve",
    "run",
    "scatter",
    "shutdown",
    "snapshot",
    "stop",
    "when",
]
