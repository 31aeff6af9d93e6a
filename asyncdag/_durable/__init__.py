"""Durable runs: executions whose function is replayed from a stored history, and so outlives its process.

A *run* is a function whose only inputs are *events*: the outcome of a step, a message, a cancellation, or a tick of the
clock. A *step* is anything that the function starts: a node, a direct call, a nested execution, a `record` or a
`yield`. Steps are numbered in the order in which the function makes them. The function has an event loop of its own,
which runs until nothing is ready after each event. So the same events, in the same order, give the same steps.

    the function binds a step ──> `HistoryWriter` stores a `BEGUN` ──> `StepLauncher` runs the step on the engine
              ^                                                                               │
              └── `Replay.apply` gives the event to the function <── `HistoryWriter` stores the outcome as an event

An event reaches the function only once it is on disk. Resuming a run is therefore no special case: the stored events
take the same path, and the steps that are still open after the last of them are launched. Each event of a step carries
the step's name and a digest of its arguments. If those differ from what the function made, the run is *blocked*. The
`BEGUN` is written ahead of the step, so that this check covers every step that may have had an effect.

A run that is in a process's memory is a `ResidentRun` there, and the process's `RunScheduler` holds its lease. The
scheduler polls the store for runs that nobody holds and that have work to do, and *claims* them. A resident that only
waits leaves memory after a while, and is replayed when its timer is due or a message comes.

These modules do no I/O, and give the same result for the same history:

    history            `Event`, and the kinds of event
    loop, stand_ins    `RunLoop`, the function's event loop, and what keeps asyncio's own sets in order there
    steps, nodes       `RunStep` and `StepTable`, and the `RunNode` that the function holds for a step
    mailbox            the messages that the function has yet to receive
    binder             turns `.bind` and direct calls into steps
    primitives         the public `receive` and `record`
    replay             one function with all of the above, to which events are applied

These connect them to the engine and the store:

    step_launcher      runs steps, each in a task
    node_driver        runs one node, as an execution of a fixed plan
    step_parent        gives ids to the work that a step starts, and keeps its nested runs
    stream_writer      stores a stream's items, bounds them, and checks them if the stream runs again
    feeds, fed_stream  give a stream's stored items to the nodes that read it
    kept_replicas      keeps the run to one replica of each pool
    history_writer     numbers one run's new events, and stores them
    resident           one run in memory: its place among `max_in_flight`, its timer and its ending
    scheduler          one graph's residents, its lease and its poll
    watches            the tasks that wait for runs' outcomes and items
    tables             the SQL statements that read and write runs
    run                the public `Run`
    reports            what `asyncdag runs` shows

The engine knows this package only as a `Binder` and a `Recorder`. `_api/graphs/durable_graph.py` is its public face.
"""
