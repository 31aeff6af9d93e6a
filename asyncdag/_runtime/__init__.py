"""The building blocks that both sides of a graph use: the caller's engine (`_engine`) and the actors (`_worker`).

**Edges.** A plan's edge carries exactly one message for each attempt. `packer` encodes a result as one payload for each
edge, an `Outlet` sends the payload, and an `Inlet` receives it. The two ends share a window of credit, which gives
backpressure: an outlet charges each message to the window, the inlet acknowledges it once the reader has taken it, and
a sender starts no more work while its window is full. On a stream's edge the items collect in an `Inbox`, which has a
window of its own.

**Calls.** Each loop of an actor has one `LoopResources`, whose `Limiter` has a *slot* for each call that may run at
once. A running call or batch is an `Activity`, which its code finds in the context variable `CURRENT`. An activity
gives its slot up while it waits for the library, as for a stream's next item, so that the work that it waits for can
run.

**Context.** Work that a call starts inherits three things: the open scope (`OPEN_SCOPE`), the propagated context
variables, and an identity. The identity comes from a `Parent`, and is the same at every attempt, so that step ids can
serve as idempotency keys.

**Measurements.** Each loop counts its calls for each graph and node, in histograms that can be merged across replicas.

    edges            the two ends of an edge, and the table of those that one partition or caller has
    packer           encodes a value for each of its edges
    streams          the receiving end of a stream
    context          the running call; the public `current` and `persist`
    resources        what the calls on one loop share
    limiter          a fair semaphore that several threads' loops can share
    propagation      the context variables that travel with calls; the public `propagate`
    bound_variables  lists the variables that a node captures at its `.bind`
    steps            step ids, and the identities of nested work
    threads          passes a call's identity on to the threads that it starts
    ranks            the interface by which a loop knows that its actor is a rank of a mesh
    records          a loop's counters and trace spans for each graph
    histograms       time buckets, counters and percentiles
    pace             a moving average of durations, by which pools notice slow replicas
"""
