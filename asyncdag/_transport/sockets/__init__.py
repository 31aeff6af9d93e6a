"""Links over Unix and TCP sockets.

A connection passes through three objects. A `Connection` is the socket during its handshake, on the service loop. The
hub then wraps it in a `SocketLink`, which deals in messages. The link owns a `Pipe`, which deals in bytes.

The byte stream consists of *frames* (see `_wire/frames.py`). A message takes this path:

1. `SocketLink.send_fields` appends the message to the pipe's *outbox*, and marks the pipe as *dirty*.
2. The loop's `WriteScheduler` decides when to flush: at once if the loop has nothing else to send, and otherwise after
   a batch has gathered.
3. `Pipe.flush` marshals the outbox into a frame, adds the frame to the *backlog* of unwritten bytes, and writes what
   the socket accepts. If bytes remain, the pipe is *clogged* until the socket is writable again.
4. At the other end, `SocketLink._read` parses the frames, and calls the handler at each message's port.

A message with large buffers or references skips the outbox. `shm/detacher.py` turns it into frames of its own.

A pipe buffers without limit. Backpressure comes from the credit scheme in `_wire/credit.py`.

Waking a sleeping process takes longer than sending a message, so after traffic the `Poller` keeps the loop spinning for
a moment. If a user's call blocks the loop, the service thread writes the pending output and the heartbeats. A
`SilenceWatch` closes a link whose peer has sent nothing for too long, unless the peer is only busy.

Modules:

- `dialler.py`: connects to an actor, and probes one that does not answer.
- `connection.py`: both halves of the handshake.
- `socket_link.py`: sends and delivers messages.
- `pipe.py`: the buffered non-blocking socket, with or without TLS.
- `direct.py`, `direct.pyx`: the pipe's fast path, in C where the package is compiled.
- `write_scheduler.py`: batches writes.
- `poller.py`: busy-polls after traffic.
- `silence.py`: detects missing heartbeats.
"""
