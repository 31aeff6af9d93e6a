"""Lets users see what a graph is and what it is doing: pictures, statistics, timelines, metrics and tracing spans.

The public methods are on `Graph`, and `_api/graphs/` makes the calls to the actors. This package has the code that
reads the data and formats it. There are four sources of data.

**The plan** gives the pictures, with no call to an actor. A `Diagram` is a plan reduced to labelled boxes and arrows,
and every format is drawn from it. A graph whose function awaits has no single plan, so its `Outline` merges the
subgraphs that have run so far into one.

**Actors' loops** keep counters for each node, a table of their unfinished calls and, during `Graph.trace`, a `Span` for
each call (`_runtime/records.py`). A *probe* is a function that reads one of these from a loop. It reaches the actor by
a control call and runs on another thread, so it answers even while a node blocks the loop.

**Meters** count executions in the caller's process, once `enable_prometheus` has been called. The nodes' counters are
fetched in the background, so a scrape reads only local memory.

**Observers** follow one execution from the caller into each of its calls. The only kind makes OpenTelemetry spans,
which are unrelated to the `Span`s of `Graph.trace`.

The engine imports neither OpenTelemetry nor `prometheus_client`. It only calls the hooks in `Observers`, which are
`None` until the user turns a feature on.

- Pictures: `diagrams` (the `Diagram`, and its text form), `pictures` (Mermaid and Graphviz), `svg` (for notebooks),
  `outlines`.
- Reading from actors: `probes`, and `stacks`, which finds the line of the user's code that a task has reached.
- Presenting what was read: `reports` (`Graph.statistics` and `Graph.pending`), `timelines` (`Graph.trace`).
- Prometheus: `meters` (the counts), `prometheus` (the collector).
- OpenTelemetry: `telemetry` (`enable_opentelemetry`), `spans`.
- The engine's hooks for both: `observers`.
"""
