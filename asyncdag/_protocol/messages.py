"""The messages that links carry.

A message is a tuple `(kind, port, ...)` of what `marshal` can write; its last two items may also be parcels. A port
names the receiver within a loop, and a message for a port that has gone is dropped. A run is the number of an attempt.
"""

SKIP = ...
"""Travels along an edge in place of a value that will never come."""

# Ports that have a fixed number. Others are random.
HOST_PORT = 0
CALLER_HOST_PORT = 1
MEMORY_PORT = 2
STATE_PORT = 3
OWNER_PORT = 4

# Along a graph's edges
PUT = 0  # run, edge, details, payload
PAID = 1  # edge, bytes: the reader has taken up this much of the edge's large values
ITEM = 2  # run, edge, payload
END = 3  # run, edge, None or SKIP or a failure
CREDIT = 4  # run, edge, items, bytes
LEAVE = 5  # run, edge

# From a caller to a host, or to one of its shares
INSTALL = 6  # base port, site, graph, owner, peers, live executions, portion
CANCEL = 7  # run
DRAINED = 8  # run: nothing more of this cancelled run is on its way
DROP = 9  # whether the graph is closed for good
FORGET = 10  # execution

# From a share to its caller
READY = 11  # None or a failure
FAIL = 12  # run, one of the outcomes below, site, payload
BROKEN = 13  # the site that cannot be reached

# About shared memory
RETIRE = 15  # segment

# About shared state
REQUEST = 16  # reply port, request, scope, ledger, key, answers received, object, name, method, attempt, arguments
WITHDRAW = 17  # reply port, request, scope, whether a later attempt may ask again
WAITING = 18  # request
ANSWER = 19  # request, whether it succeeded, payload
WANT = 20  # reply port, owner, a scope to break or 0 to start the state actor

# Between the state actor and its journal
ATTACH = 21  # reply port, the journal or None if this life has had it
APPEND = 22  # batch number, batch
STORED = 23  # batch number
INQUIRE = 24  # number of a scope or a ledger
STATUS = 25  # the same number, None if it is closed or else whether it is broken

# The outcomes in a FAIL
RAISED = 0
RETURNED = 1
FAULTED = 2
STOPPED = 3
