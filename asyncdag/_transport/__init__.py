"""Carries messages between event loops, within a process, on one machine or across machines.

A *link* is an ordered, two-way connection between two loops. All graphs and calls between those loops share it. Each
message names a *port*, a number that selects a `Receiver` on the destination loop. A loop's *hub* holds its links and
its table of ports. The messages themselves are defined in `_wire/`, and this package only delivers them.

A link comes about in three steps:

1. Each actor has a `Listener`, with a Unix socket for its own machine and a TCP socket for others. The actor's address
   and secret reach a caller through the backend.
2. The caller's hub dials, and both ends prove that they know the secret. The handshake runs on the *service loop*, a
   thread of the library's, so it succeeds even while a user's loop is blocked.
3. The hub at each end wraps the connected socket in a `SocketLink`. From then on the user's own loop reads and writes
   the socket, so a value crosses no thread.

To send, a higher layer calls `Link.send`, which only queues, and then `hub.writer.settle`, which writes at once or
gathers a batch. Two things travel beside a message and not in it: large buffers, through shared memory, and Ray's
references, through a control call. The receiving link holds the message back until those have arrived.

A link is never repaired. When it closes, its `on_lost` callbacks run, and higher layers decide what to retry. The
service loop sends a heartbeat on each link every second, so a busy actor is not mistaken for a dead one.

An *interrupt*, in this package, is an exception that a signal handler raises, such as `KeyboardInterrupt`. One can
surface at any call. Code here is ordered so that a message is then either sent whole or not at all.

Modules:

- `link.py`: the base classes `Link` and `Receiver`, and the link from a loop to itself.
- `hub.py`: one loop's links and ports, and the session's table of hubs.
- `listener.py`: an actor's listening sockets, which also serve the inspections of `_snapshot`.
- `sockets/`: links over sockets, with handshakes, write batching, polling and heartbeats.
- `shm/`: shared memory for large buffers.
- `references.py`: sends `ObjectRef`s and actor handles beside a message.
- `service.py`: the library's own threads, and functions for waiting across threads.
- `guest_loop.py`, `host.py`: the loop that runs sequential graphs, and the callers' loops that do its I/O for it.
- `settings.py`: the `ASYNCDAG_*` environment variables.
- `spawn_lock.py`: lets several uvloops in one process start subprocesses safely.
"""
