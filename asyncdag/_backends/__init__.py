"""The backends, which place, start, restart, find and kill actors.

asyncdag sends calls and results over its own links, so it needs little from the system that hosts its actors.
`_interfaces.py` states those needs as two base classes, which each backend implements:

- A `Backend` starts actors and looks them up by name. It also supplies the session's pickler class. `init` creates one
  backend, and other layers find it as `parts[Backend]`.
- An `ActorRef` refers to one actor, across all of that actor's incarnations. An *incarnation* is one process of an
  actor, between restarts. A strong reference keeps the actor alive, and a weak one does not.

Both backends run the same actor code. For each incarnation, the backend creates an `ActorProcess` (see `_worker/`),
calls its `construct` method to run the user's `__init__`, and then calls `adopt` on each of the actor's event loops.
From then on the actor listens for links, and graphs and direct calls reach it without going through the backend.

Two kinds of request do go through the backend:

- A *control call* (`ActorRef.ask`) runs one of the library's own functions in the actor, away from the user's loops. A
  caller makes one, for example, to learn the address on which the actor listens.
- A `.remote()` call (`ActorRef.submit`) runs a user's method, and returns the backend's own kind of future.

A backend also stores *notes*: short texts about an actor that outlive an incarnation, such as the reason why a mesh
restarted.

Modules:

- `local.py` runs each actor loop as a thread of the calling process. `init(local=True)` selects it, mainly for tests.
  `local_pickler.py` is its pickler.
- `ray/` runs each actor as a Ray actor. It is the default, and the only package that imports Ray at run time.
"""
