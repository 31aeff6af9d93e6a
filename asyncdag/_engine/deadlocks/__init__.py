"""Deadlock detection: turning a wait into an error, where the library can prove that the wait would never end.

Each case is code that waits for something which is itself waiting for that code. A false alarm is worse than a hang, so
a check raises only on proof, and a wait that the check cannot follow is left alone.

The first kind is an actor that waits for itself. Its code has called the actor's own handle, and:

- every slot of the loop is held by a call that waits in this way; or
- the code is the `lifespan`, and the actor takes no calls until that yields; or
- the code is a rank of a mesh, and a mesh runs one call at a time.

`DeadlockWatch` looks for these from a timer, so detection adds nothing to the path of a call. A check has three parts.
It describes, as a `Blockage`, which nodes of each attempt cannot finish. From those it derives the *starved* futures,
which cannot be resolved while the blockages last. Finally it verifies that the code which causes the blockages is
waiting for starved futures and for nothing else. If a second check agrees, those futures get an `Error`.

The second kind is a call of `aclose(drain=True)`, or a removal from a pool, inside the very execution that it would
wait for. That can be known in advance, so the call raises before it starts to wait.

Modules:

    watch       `DeadlockWatch`, and one check for each way in which an actor can wait for itself
    blockages   `Blockage`, and the futures that some blockages starve
    tasks       `Tasks`, a snapshot of what a loop's tasks are waiting for
    self_waits  the checks for the second kind
"""
