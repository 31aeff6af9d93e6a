"""Tells what every actor of a cluster is doing, and which call is waiting for which.

`asyncdag.snapshot`, the `asyncdag` command and the chains of waits in `Graph.pending` all come from here. Nothing is
recorded in advance. A snapshot is worked out when it is asked for, from the tables that calls keep anyway:

1. The backend lists the cluster's actors, each with the address of its listener (`Cluster.list_actors`).
2. The asker dials every listener at once, as any caller would, but asks for an *inspection* in place of a link. One
   question and one answer pass, and the connection is closed. So an asker that has gone leaves nothing behind.
3. Each actor makes an `ActorReport` on one of the library's threads, so it answers while its own loops are blocked. A
   `CallReport` has the *key* of the call's attempt, which is a port and an id, and the keys that the call waits for.
4. The asker joins the reports by those keys, marks the deadlocks, and makes the records that users get.

The loops keep running meanwhile, so this package copies each table before it iterates over the table. A process that is
not an actor does not listen. It therefore appears only as a caller, by the name that it gave when it dialled.

Modules:

    survey          the public `snapshot`, which lists the actors and asks them
    exchange        the question and the answer on a connection
    reports         what an actor answers
    report_builder  makes the answer, in the actor
    waits           finds the attempts that each call is waiting for, in the actor
    receivers       the base classes through which a higher layer, such as remote objects, shows calls of its own
    assembly        joins the reports into a `Snapshot`
    deadlocks       finds the cycles of waits that cannot end
    snapshot        the public `Snapshot`
    records         the frozen records in a `Snapshot`
    outline         groups a snapshot's calls into a tree, for people to read
    chains          puts a snapshot's chains beneath the nodes of `Graph.pending`
    traffic         the calls of each method in an interval, for `asyncdag top`
"""
