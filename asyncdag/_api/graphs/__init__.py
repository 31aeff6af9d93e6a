"""`compile`, and the `Graph` objects that it returns.

A graph has one of two forms, which `compile` chooses by the kind of function that it is given:

- A plain `def` is traced once, with placeholders for its parameters. The nodes that it binds become a plan, and the
  result is a `FixedGraph`, whose every execution runs that plan.
- An `async def` or an async generator is not traced. The result is an `AwaitingGraph`, which runs the function in each
  execution, and sends its nodes to the actors as it binds and awaits them.

With a store, either kind of function gives a `DurableGraph`, whose executions are the runs of `_durable`.

All three classes derive from `Graph`, which has the docstrings and the shared methods. A graph is a thin shell around
an `Executor` of the engine, which has the plan, the limits and the deployments. For each execution the graph makes a
*driver*, which takes the execution through its attempts.

The session's inventory holds the executor, and not the graph. So a graph that the user drops is freed, and its
finaliser closes the executor. Pickling a graph sends its plan or its function, and the copy gets an executor of its
own.

Modules:

- `compiler`: `compile`, and the awaitable that it returns.
- `graph`: `Graph`.
- `fixed_graph`, `awaiting_graph`: the two forms.
- `durable_graph`: `DurableGraph`.
- `mapper`: the tasks behind `Graph.map`.
- `progress`: the bar of a `map`.
- `map_inputs`: protects the inputs of a `map` from an iterator that reuses its buffers.
- `inspection`: `Graph.statistics`, `Graph.pending` and `Graph.trace`, which query the actors.
- `metrics`: `enable_prometheus`, which polls the actors for the same counters.
"""
