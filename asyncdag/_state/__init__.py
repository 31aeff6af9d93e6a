"""Shared state: remote objects, the state actor that holds them, and the journal from which they are rebuilt.

A remote object is a plain Python object that executions call through a proxy. Each object belongs to a scope. The
process that opened a scope is the scope's *owner*, and one *state actor*, started on first use, holds the objects of
all of that owner's scopes. The package makes two guarantees.

Objects survive the state actor. The state actor sends each change to a *journal* in the owner's memory, and replies to
a call only after the journal has stored the change (write-ahead logging). A new incarnation of the actor is rebuilt
from the journal. The journal holds the call itself if an analysis of the method's bytecode shows that a replay would do
the same again, and otherwise holds a pickle of the object's new state.

A call takes effect once. The state actor remembers the answer to each call under an idempotency key, and gives a repeat
of the call the remembered answer. A call is repeated when its link is lost, or when a *retrier* (an enclosing execution
that has retries) runs the calling node again. The answers that a retrier may need are kept in its *ledger* until the
retrier ends.

The path of a call:

1. `proxy` encodes the arguments, and `effects` adds an idempotency key if the caller has a retrier.
2. `client` sends the call, and sends it again if the link is lost.
3. In the state actor, `server` reads the message and makes a `Request` (`request`).
4. `registry` keeps the request until it knows whether the scope and the retriers are still open. `ledgers` then chooses
   the request's ledger.
5. `scope` answers a repeat from `answers`, or runs the call on an object (`remote_object`) in its `scope_data`. A call
   whose guard (`guards`) is false waits in `waiters`.
6. `commits` sends the changes to the journal, and holds back the reply until the journal confirms them.

The other modules:

- `state_service` is the package's entry point in each process, and finds state actors. `owner` starts this process's
  state actor, and keeps the `journal`.
- A retrier may run in a process other than the owner. `reporter`, in that process, tells `retriers`, in the state
  actor, when the retrier has ended.
- `owner_request` reaches a process that does not listen for connections, such as a script's.
- `determinism` decides whether a call can be replayed. It uses `bytecode` to read code, `contents` to inspect values,
  and `variables` to watch state outside the object.
- `equality` compares a repeated call's arguments, or a replayed call's result, with the recorded ones.
- `index` defines `IncrementalIndex`, a ready-made remote object.
"""
