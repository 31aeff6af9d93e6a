"""Keyed actors: many small objects, one for each key, whose state is in a store.

A few ordinary actors, the *hosts*, keep the objects in memory. The *layout* is the number of hosts, which decides the
host of each key, and a *generation* that counts its changes. Hosts are detached and have names, so any process finds
them. Each process that has called `keyed` has a `Keeper`, which starts the hosts that are missing and sends each a
heartbeat. A host that gets no heartbeats exits. A resize starts its new hosts before it stores the layout.

One call:

1. `KeyedCall` gives the call an id, which is derived from its caller's step id if that caller may be repeated, and
   sends it to the key's host as an ordinary direct call. A node does the same from the loop that runs its graph.
2. On the host, the call's `Turn` waits until it holds the key, and until the host's `Tenure` allows serving that key.
3. If the call may be a repeat, the `Server` looks for a stored *answer* under its id, and returns that if there is one.
4. The server loads the object if need be, and runs the method. If the state has changed, one write stores the state and
   the answer. The write needs the host's lease, the state's version, and an id that has no answer yet. If the state is
   as it was, the answer is stored only if other code may repeat the call.
5. If anything raises once the method has begun, the object is dropped, so the next call loads the stored state.

If the host dies, its link is lost or it raises `Moved`, the caller sends the call again under the same id. To the work
that the method starts, the caller is therefore one more *retrier*, so that work takes effect once too.

A host serves a key only under a live lease, and only once every host that has a lease has adopted the same generation.
A host adopts a generation by first giving up the keys that it loses. So no two hosts ever serve one key.

In the caller:

    keyed          the public `keyed`
    keyed_actors   the public `KeyedActors`
    handles        `carts[key]`, and its methods
    calls          one call, through as many sends as it takes
    call_base      the parts of a call that do not wait: its id and its request
    sends          one send of a call to a host
    waits          tells hosts of the waits that they cannot see
    directory      where this process finds the hosts
    keeper         starts the hosts, and keeps them alive

In a host:

    host           the actor, its background work and its control calls
    server         runs one call atomically
    turns          one call's hold on a key
    residents      the keys that are in memory: their queues, and eviction
    objects        one user's object, and its state
    lifespans      runs an object's `lifespan`
    states         checks that a state misses nothing, and will load again
    tenure         the host's lease, and the keys that it may serve
    outcomes       makes the answer of a call that has changed nothing, and replays answers
    answers        deletes the stored answers that no repeat can ask for
    attempts       refuses a call that a retry of it has overtaken
    cycles         finds cycles of waits between keys
    suspects       isolates the calls that may be killing the host

In both:

    protocol       what callers and hosts tell each other, and the layout
    tables         the SQL statements

The engine knows a keyed method only as a `ForeignCallee`, and carries two facts for this package in each `Ancestry`.
"""
