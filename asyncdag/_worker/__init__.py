"""The code that runs inside an actor: it receives a node's inputs, calls the user's method, and sends the result on.

An `ActorProcess` is one incarnation of an actor. It has an `ActorLoop` for the default event loop, and one for each
concurrency group. A caller installs a *partition* on a loop: the part of a plan that the loop is to run. After that,
each attempt takes this path:

- The partition's `PartitionRunner` receives one `Put` message along each incoming edge.
- If the node has several inputs, its `NodeRunner` collects them.
- A `Call` starts a task. The task waits for a *slot* (one unit of the loop's concurrency limit) and for credit on the
  node's outgoing edges, decodes the arguments, and runs the method.
- However the call ends, it sends exactly one message along each outgoing edge: the result, or `SKIP` if the call failed
  or was cancelled. It reports a failure directly to the caller.

A loop can keep a result for two reasons. In a graph with retries, the `ResultCache` keeps each node's outputs, so that
a later attempt need not run the node again. In a graph whose function awaits, a result may be ready before its readers
have been bound. It then becomes a *held value*, which an internal *recall node* reads later.

The actor and its loops:

- `actor_process`, `actor_loop`: starting, lifespans, installing partitions, and stopping.
- `blocked_loops`, `full_loops`: the warnings about a method that blocks the default loop, and a loop that stays full.
- `sequencer`, `arguments`: the order of `.remote()` calls, and the references among their arguments.

Running a partition:

- `partition_runner`, `node_runner`: handling a partition's messages, and joining a node's inputs.
- `bound_node`: what all the calls of a node share, worked out once at installation.
- `call`, `call_base`: one run of a method, as an interpreted coroutine on a compiled base class.
- `backlog`, `offers`: the attempts that have not started on a replica, which their caller may move to another.
- `error_reports`, `forks`: what happens when a method raises, in the actor or in a child that it forked.
- `result_cache`, `sweeps`: outputs cached for retries, and finishing an attempt after a partition is lost.

Special kinds of node:

- `producer`, `generators`: streaming methods.
- `batches`, `batch_sizes`, `self_calls`: batch methods.
- `held_values`, `loans`, `tee`: held values, held values with `copy=False`, and held streams.
- `scatter`: arguments and results that have one part for each rank of a mesh.
"""
