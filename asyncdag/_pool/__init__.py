"""Pools: replicas of one actor class that are used as one, and whose membership can change while they serve.

A `Pool` has a `Member` for each replica. The engine knows the two only as the protocols `ReplicaSet` and `Replica`.
There is no central balancer: each process chooses replicas for itself, from what it has seen of them.

Choosing. The pool's `Router` picks the replica with the fewest of this process's attempts in flight. It avoids replicas
that are down, and *outliers*, which fail far more often or are far slower than their peers. An outlier gets an
occasional probe, to show whether it has recovered. A call with a key goes to the key's replica, by rendezvous hashing.

Leases. Choosing a replica takes a *lease* on it, which an execution keeps until it ends or moves to another replica. A
value that is held on a replica has a lease too. A member that is removed is *draining*: the router does not choose it
any more, and it is gone when its last lease has been released. So no execution fails because the members change.

Copies. Pickling a pool gives another process a *copy*. Only the process that made the pool, its *maker*, may change it,
and each change raises the version of its `Membership`. The maker starts a *directory* actor when it first pickles a
pool. In the maker and in each copy, a `Subscriber` long-polls the directory. Each poll reports the membership that the
process has, and the removed members on which it still has work. The directory answers once it has a newer membership.
A removal is complete when every process has the new version and none reports work on the removed member.

Vacancy. While a pool has an autoscaler, it may have no live replica. Its executions then *stall*: they wait in
`Pool.stalls`, and count as *demand*, which wakes the autoscaler. A copy sends its demand with its polls.

Sticky broadcasts. The maker records them in a `StickyLog`. A `StickyKeeper` for each replica repeats them on each new
incarnation and then opens that incarnation's *gate*. No process gives work to a replica whose gate is shut.

Work that has not started can move to another replica. The engine does that, in `_engine/rebalancer.py`.

Modules:

    pool        `Pool`: the members, and the state that the other modules share
    registry    `Pools`, the session's table of pools, and pickling a pool
    member      `Member`: one replica's leases, load and state
    router      `Router`: the choice of a replica
    outliers    the statistics that tell a failing or slow replica from its peers
    changes     adding and removing one member
    directory   the directory actor
    subscriber  `Subscriber`: one process's long poll of the directory
    broadcasts  calling every replica
    sticky      `StickyLog` and `StickyKeeper`: remembering sticky broadcasts, and repeating them
    gate        `StickyGate`: holding work back until a replica has had those broadcasts
    demand      `Demand`: the load that the replicas cannot see
    loads       asking the replicas how many calls they have
    scaler      `Scaler`: the autoscaler's decisions
"""
