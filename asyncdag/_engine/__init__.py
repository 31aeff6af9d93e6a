"""The caller's side of an execution: admitting it, sending its attempts, and deciding what follows a failure.

An *execution* is one `graph.execute` or one direct call, and an *attempt* is one try at it. The engine sends the inputs
and waits for the outputs. In between, values go from actor to actor, where `_worker` runs the nodes.

    Executor    one per graph or directly called method: the plan, the retry policy and the limits
    Deployment  one per executor and caller loop: the plan as it is installed on the actors
    driver      one per execution: the coroutine that the caller awaits, such as `FixedDriver.run`
    Execution   one per execution: its place among `max_in_flight`, its scope and its `RetryBudget`
    Runner      one per execution (or per subgraph, if the function awaits): makes each `Attempt`

One execution, as `FixedDriver.run` drives it. A *lease* keeps a replica in its pool, a `Put` is the message that
carries one value along an edge, and *credit* is how many bytes an edge may still send.

1. `Execution.begin` numbers the execution, opens its scope, and takes a place from the graph's `Admission`.
2. `Runner.start` leases a replica from each pool (`ReplicaChoice.make`), gets the running loop's deployment and its
   *route* to those actors (`Executor.route`), and makes an `Attempt`.
3. `Deployment.send` has the driver's `inputs` encode the arguments, and sends a `Put` along each edge that leaves the
   caller. If the route is still being installed, or has no credit, `Deployment.submit` first puts the attempt in the
   `LaunchQueue`.
4. Each output comes back as a `Put` (`Deployment._on_put`). The last one concludes the attempt and wakes the driver.
5. `FixedDriver.succeed` decodes the result, and gives back the place, the scope and the leases.

One retry, after an actor has died in step 4. It needs `retries` above 0, and an actor that restarts or another replica.

1. The link to the actor breaks. `Losses.lose` retires the deployment, and has the actor's `Endpoint` find out why. The
   attempts that still needed the actor are concluded with that `Failure`, and their other nodes are cancelled. (If a
   node raises, a `Failed` message concludes its attempt instead, and the deployment stays in use.)
2. The driver wakes and calls `FixedDriver._recover`. `Runner.failure_report` adds the facts that decide a retry.
3. `Execution.judge_failure` passes the report to the `RetryBudget`, which gets a verdict from `recovery.decide`:
   give up, resend, replay or recompute. The budget counts the retry, unless another execution may have caused the
   death.
4. `Runner.reconsider_replicas` picks the replicas to leave, and `Execution.pause` waits for the backoff and the
   `Quarantine`.
5. The driver calls `Runner.start` again. A new deployment installs the plan, waiting for the restart if need be, and
   the original inputs are sent again. A node that had finished on a surviving actor, and whose inputs are not known to
   have changed, sends its cached output without running.

Modules:

    executor, execution, runner         the objects above
    admission                           `max_in_flight`, load shedding and draining
    recovery, retry_budget, quarantine  whether to retry, what that costs, and finding an input that kills actors
    replicas, replica_choice            the interface of a pool, and the replicas that each attempt uses
    rebalancer, moves, stalls           moving attempts that have not started, and waiting for a pool to have a replica
    scopes                              which of this process's scopes and ledgers are open
    roll_calls                          asking another process whether its executions have ended
    stream, callback_waiter             the iterator that users get, and a stand-in for an attempt's future
    work_ids, identity                  the ids of executions that are nested in a durable run, and of their targets
    key_holders                         the calls of keyed actors that may be waiting for an execution
    recorder                            how a durable run takes over the work that its function starts
    deployments/                        reaching actors, installing plans, and following attempts in flight
    fixed/, dynamic/                    the drivers of fixed plans, and of functions that await
    deadlocks/                          turning a wait that can never end into an error
"""
