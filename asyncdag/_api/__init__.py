"""The objects that users hold: actor classes, handles, pools' replicas and graphs.

This layer checks users' arguments, and turns each request into objects of the layers below, which do the work. Its
public docstrings are the reference manual.

A subclass of `Actor` is a plain class with options. `Model.remote(...)` makes a `Launcher`, which pickles the class and
its arguments, asks the backend to start an actor, and returns a `Handle`. A handle wraps a *target*: the `Endpoint` of
one actor or mesh, or a `Pool`. Each attribute of a handle is a `BoundMethod`, which can be used in three ways:

- `await handle.method(x)` is a *direct call*. It runs a plan of one node over a link, through the same `Executor` and
  `FixedDriver` as a graph.
- `handle.method.bind(x)` makes a *node*, either of the graph that `compile` is tracing or of the running execution of a
  function that awaits.
- `handle.method.remote(x)` goes through the backend, to give an `ObjectRef`. The actor serves it by making a direct
  call to itself.

The session's `Inventory` lists the actors and graphs that this process has made, so that `shutdown` and the pytest
plugin can stop them. It holds the actors weakly: handles, graphs and calls are what keep an actor alive.

Modules:

- `actor`: `Actor` and `Launcher`.
- `decorators`: `method` and `batch`.
- `typed_methods`: the types that those decorators show to type checkers.
- `handles`: `Handle` and `BoundMethod`.
- `handle_functions`: `get_actor`, `pool`, `stop` and `kill`.
- `opening`: the coroutine that `compile` and `keyed` return.
- `remote_calls`: both ends of a `.remote()` call.
- `batch_calls`: an actor's calls to its own batch methods.
- `inventory`: `Inventory`, and the steps that stop an actor.
- `replicas`: `replicas`, through which users change a pool's members.
- `replica_changes`, `autoscaler`, `health`: starting and stopping replicas, and doing so for their load and health.
- `pool_notices`: publishing the members of pools, for `asyncdag actors`.
- `sticky_calls`: the calls of a sticky broadcast.
- `contents`: copying and comparing users' data without pickling it.
- `graphs`: `compile` and `Graph`.
"""
