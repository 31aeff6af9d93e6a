"""Reaching actors, installing plans on them, and following the attempts that run there.

A *deployment* is a plan installed for one of the caller's loops, on one incarnation of each actor that it uses. Once it
is installed, an attempt costs one message for each edge, and no call to the backend. A deployment is never repaired. A
fault, or a replica leaving its pool, *retires* it: it takes no new attempts, finishes those that it can, and closes.
The next attempt makes a new deployment. (An *incarnation* is one process of an actor, between restarts.)

A *partition* is the part of a plan that one loop runs, and a *placement* is a partition on one particular actor. A
partition on a pool has a placement on each replica that has been chosen for it. A *route* is the placements that one
choice of replicas uses. Each placement has a *port*, by which messages name it.

To install a route, the `Installer` has each actor's `Endpoint` locate and dial the actor. It sends each new placement
`Install`, and a `Connect` for each other placement that it sends to. The placements answer `Ready`. Until the route is
ready, and whenever its edges have no credit, attempts wait in the loop's `LaunchQueue`.

`Deployment.send` enters an attempt in the `AttemptTable` and sends its inputs. The attempt is *concluded* when its
outcome is known, and has *drained* when every edge to the caller has delivered a value or a *skip*, which is sent in
place of the value of a node that failed or did not run. If a node raises, its partition sends `Failed`. The deployment
concludes the attempt and sends `Cancel` to its placements, and later `Drained`, so that they can forget it.

When a link is lost, `Losses` retires the deployment and has the cause diagnosed: a death, or only a broken link. It
then fails the attempts that still needed that placement. The others go on.

Modules:

    deployment    `Deployment`: sends attempts, and handles every message that comes back
    installer     `Program`, `Placement`, `Route` and `Installer`
    endpoint      `Endpoint`: where one actor listens, or why it is dead; `Callee`: an actor or a pool
    attempt       `Attempt` and `AttemptTable`
    launch_queue  the attempts that cannot be sent yet
    caller_loop   what all the deployments of one loop share
    losses        what a lost link means for each attempt
    diagnosis     why a link was lost, and which values had got through
    sweeps        finding out when the surviving nodes of a failed attempt have ended
"""
