"""The data that travels on a link between two loops, and how it becomes bytes. Nothing in this package does I/O.

A user's value goes through three forms on its way to a socket:

- A *payload* is an encoded value, made by `values.encode`. A small number, string or `bytes` is its own payload. Any
  other small value is a tuple of one pickle. A large value is a `BufferPayload`, which keeps its big buffers outside
  the pickle so that they can travel through shared memory.
- A *message* is a named tuple such as `Put`. Its first field is a *port*, the number of the object in the receiving
  loop that handles the message. Its last two fields may be payloads. Messages are written by `marshal`.
- A *frame* is a header and a body on the byte stream. One frame holds a list of small messages, or one message together
  with a *manifest* that says where the message's large buffers are.

An exception travels as a `Failure`, from which each caller makes a new exception of its own. Flow control is by credit:
a sender charges each message to a window and starts no more work while the window is full, and the reader acknowledges
the messages that it consumes.

Values:

- `payloads`: the forms of a payload, and their copies, sizes and digests.
- `values`: `encode`, `decode` and the pickler behind them.
- `plain_writer`, `plain_reader`: compiled fast paths for pickling and unpickling simple values.
- `arrays`, `tensors`, `exceptions`, `variables`, `names`: how particular kinds of object are pickled.
- `references`: which objects, such as handles, mean nothing outside their process or cluster.
- `failures`: why a call or an attempt failed, as data.

Messages:

- `messages`: every type of message.
- `addresses`: where an actor listens, and how ports are numbered.
- `contexts`: what a message says about its execution, such as the scope and the attempt number.
- `credit`: the send and receive windows.

The byte stream:

- `handshake`: mutual authentication at the start of a connection.
- `frames`: the kinds of frame, and their parser.
- `manifests`: how a message refers to the buffers that travel beside it.
"""
