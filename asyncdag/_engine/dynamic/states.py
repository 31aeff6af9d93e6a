"""The states of a subgraph, and the transitions between them.

Each transition is a dict from the states in which it is allowed to the state that follows, so any other use of it
raises `KeyError`. These are the usual paths:

    WAITING --SEND--> RUNNING --SUCCEED--> DONE
       ^                 |                  |
       |              RECOVER               |
       |                 v                  |
       +----RESET--- RECOVERING             |
       |                 +--FAIL--> FAILED  |
       +----RESET---------------------------+  (a value that was lost or is out of date is made again)
"""

import enum


class SubgraphState(enum.IntEnum):
    WAITING = enum.auto()
    """Not sent yet. It waits for its sources to be sent, for its keys, or for the pause before a retry."""
    RUNNING = enum.auto()
    RECOVERING = enum.auto()
    """Its attempt failed, could not be sent, or ended with `Return`. The retry handler decides what follows."""
    DONE = enum.auto()
    FAILED = enum.auto()


WAITING, RUNNING, RECOVERING, DONE, FAILED = SubgraphState

SEND = {WAITING: RUNNING}
SUCCEED = {RUNNING: DONE}
RECOVER = {RUNNING: RECOVERING}
FORCE_DONE = dict.fromkeys([WAITING, RUNNING, RECOVERING], DONE)
"""The subgraph has given everything that is wanted of it, so it counts as done however its attempt ends."""
RESET = dict.fromkeys([WAITING, RUNNING, RECOVERING, DONE], WAITING)
FAIL = dict.fromkeys([WAITING, RUNNING, RECOVERING, DONE], FAILED)
