"""Fork hooks that give the parent and the child each their own copy of an array in shared memory.

A sole holder's views are of a shared mapping, so after a fork each process would see the other's writes. Just before a
fork, the parent therefore replaces that mapping with a private mapping of the same file. Nothing is copied then.
Afterwards the kernel copies each page that either process writes, as it does for ordinary memory. The views of
read-only readers are private from the start.

Both processes still read the unwritten pages from the file, and neither knows when the other has finished. So a claim
that was held during a fork is never given back or passed on. Dropping the claim retires the segment, and the kernel
frees the file with its last mapping.

`_session.py` registers the hooks.
"""

from __future__ import annotations

import os
import sys
import threading

from ..._parts import parts
from ..spawn_lock import only_execs
from .segments import Fork, Segments

_STILL_SHARED = (
    b"asyncdag could not give this forked process its own copy of the large arrays that its parent holds, so it exits. "
    b"The parent ran out of memory mappings, or was interrupted as it forked. Keep fewer arrays, or use 'spawn'.\n"
)


def before() -> None:
    """Make every sole holder's views copy-on-write, unless the child will only start another program."""
    table, thread = parts[Segments], threading.get_ident()
    if only_execs(sys._getframe().f_back):
        table.forking[thread] = Fork.EXEC
        return
    # Set first, so that other threads prepare any views that they create in the meantime.
    table.forking[thread] = Fork.UNPREPARED
    for claim in table.viewed():
        claim.make_private()
    table.forking[thread] = Fork.PREPARED


def in_parent() -> None:
    """Count the fork, so that the claims which were held during it are never given back."""
    table, thread = parts[Segments], threading.get_ident()
    if table.forking.get(thread) is not Fork.EXEC:
        table.forks += 1
    table.forking.pop(thread, None)


def in_child() -> None:
    """Count the fork, and exit if `before` failed and left an array shared with the parent."""
    table = parts[Segments]
    fork = table.forking.get(threading.get_ident(), Fork.UNPREPARED)
    table.forks += 1
    table.forking.clear()
    table.fork_lock = threading.RLock()
    # Python forks even if a hook has raised, so the only way to refuse is to end the child.
    if fork is Fork.UNPREPARED and not all(claim.segment.mapping.is_overlaid for claim in table.viewed()):
        try:
            os.write(2, _STILL_SHARED)
        finally:
            os._exit(1)
