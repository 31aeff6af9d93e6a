"""Sends large buffers through shared memory, beside their message, and tracks who may use that memory.

A receiver always gets what behaves as its own copy of a value. Within that rule, this package copies as little as it
can: once for an ordinary array, and not at all for a result that is already in shared memory.

Terms:

- A *segment* is an anonymous file that several processes map. The process that created it fills it again when it is
  free. A *retired* segment is never filled again, and disappears with its last mapping.
- A *claim* is a process's hold on a segment. It lasts as long as any view of the memory does.
- A *share* is the flag byte, at the segment's end, that stands for a claim. The *sole* share allows writing. Read-only
  readers each have another share, and a copy-on-write mapping.
- A *region* is a group of a message's buffers that travel together: in one segment, or else as a *blob* of bytes on the
  socket. The message's *manifest* lists its regions (see `_wire/manifests.py`).
- A buffer's *home* is its place in a segment that the sender may give or lend to a reader.

A large value takes this path:

1. The link's `Detacher` looks for each buffer's home. A buffer has one if it lies in a segment and the sender has
   dropped all its views. Any other buffer is copied into a segment from the link's `SegmentPool`.
2. The `Lender` sends the segment's file descriptor on the link's side socket, once, and names the segment with a
   number. The manifest carries that name and the receiver's share.
3. The peer's `Borrower` maps the segment, and its `Attacher` builds the payload from views of a new `Claim`.
4. When the receiver drops its last view, the claim clears its share. The pool sees that the segment is free.

Shared memory is only an optimisation. If the sender cannot get a segment, or the receiver is on another machine, the
region goes as a blob. If the receiver cannot map a segment, it asks for a blob, and the message waits.

Modules:

- `detacher.py`, `attacher.py`: take a message's attachments out, and put them back.
- `ownership.py`: decides whether a buffer's memory can move to its reader, and lays buffers out in regions.
- `lender.py`: the segments that both ends of one link map.
- `pools.py`: reuses segments, under a cap for the process.
- `segments.py`: segments, claims, and the process's table of them.
- `mappings.py`: the system calls for anonymous files and their mappings.
- `relays.py`: sends a read-only region to another machine once, for all of its readers there.
- `forks.py`: makes arrays copy-on-write when the process forks.
- `finalisers.py`: checks whether dropping a value could run code.
- `parallel_copy.py`: copies a very large buffer on several threads.
- `empty.py`: `asyncdag.empty`.
"""
