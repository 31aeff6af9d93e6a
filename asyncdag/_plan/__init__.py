"""Turns a graph's function into a *plan*: a checked graph, as plain data. The package does no I/O.

`compile` calls a plain `def` once, with *placeholders* in place of its inputs. Each `.bind` records a `Binding` and
returns another placeholder. The planner turns each binding into a `Node`, joins the nodes with `Edge`s, and groups them
into *partitions*, one for each loop that runs some. A node's *inlets* and *outlets* are its incoming and outgoing
edges. The edges from the caller are the plan's *feeds*, and the edges to the caller are its *outputs*. A function that
awaits is not traced: the engine sends its nodes in *subgraphs*, and the same planner makes a plan of each subgraph.

Here is the path of the arguments of `model.embed.bind(tokens["ids"], 8)`, from a plain `def` to the socket:

1. `BoundMethod.bind` (`_api/handles.py`) makes a *template* of each argument. `8` is encoded at once, and a `Constant`
   holds that *payload*. `tokens["ids"]` becomes a `Hole`, which holds the placeholder: a *source* (a binding, or the
   graph's inputs) and a *path* into the source's value. A list, tuple or dict around placeholders is a `Container`.
2. The planner makes one edge from the source to the reader, and adds the path to `Edge.parts`. It replaces the `Hole`
   with an `InletPart`, which says which *part* of which inlet goes there. The templates end up in `Node.args`.
3. A constant travels once, inside the `PartitionPlan` that is installed on the node's loop.
4. A part travels in every attempt. Where the source's value is produced, `_runtime/packer.py` selects each edge's
   parts, and `_wire/values.py` encodes them as that edge's payload. The caller packs a graph's inputs in the same way.
5. The edge's `Outlet` (`_runtime/edges.py`) charges the payload to the edge's credit, and queues it on a link in a
   `Put` message, with the attempt's envelope. The link writes its messages to the socket in frames (`_wire/frames.py`).
6. The reader's loop receives the `Put` at an `Inlet` and decodes the payload. `fill` builds the argument from the
   template.

In a function that awaits, constants differ between executions, so they are not in the plan: each node's constants
travel on a feed, as one payload. A node nested inside such a constant leaves a *gap* in the pickle, which the reader's
loop fills when it decodes the payload.

- Describing actors: `specs` (a class and its methods), `callables` (looking through decorators), `batch_member` (the
  descriptor of a batch method), `ray_settings` (refusing what only a plain Ray actor honours).
- Tracing: `tracer` (the entry point), `placeholders`, `templates`, `template_builder` (from a value to a template),
  `keys` (routing keys for pools), `foreign` (Ray's own DAG nodes).
- Planning: `plan` (the data), `planner`, `shapes` (the plan of a subgraph), `ranks` (the plan of a mesh call).
- Refusing to treat a placeholder as a value: `misuses` covers operators and conversions. Identity and type tests call
  no special method, so `bytecode` finds them, `watcher` stops at them, `expressions` evaluates their operands and
  `type_tests` judges them. `unawaited` makes a static check of an `async def`, and `variables` refuses a plain `def`
  that changes a propagated context variable.
- Comparing values between processes, for durable runs: `digests`, and `captures` (the data in a closure).
- Finding the nodes in a value that an awaiting function returns or resolves: `node_search`, `referents`.
"""
