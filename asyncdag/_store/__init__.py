"""The store: a database in which work outlives its process. This package knows nothing of runs but their tables.

A `Store` has one connection, which belongs to a thread of its own, the `Committer`. Other code hands the committer
*operations*: functions that take the connection. All the writes that are waiting share one transaction (group commit),
and the writes of one kind share one call of their function, so that they can share statements too. An operation's
answer is given only after the commit. If the database is away, locked or full, the committer repeats the transaction
until it succeeds, and each write takes effect exactly once. A commit waits for the disk, unless none of its writes
needs that.

A `Lease` is a row that the committer keeps renewing. Other tables name their rows' owners by a foreign key to that row.
Any process deletes the leases that have expired, which frees all that they owned. A transaction first locks its
leases, and leaves out the writes of any whose row has gone. So a process that was paused can store nothing (fencing).

    store                 `open_store` and `Store`
    committer, leases     the thread, with group commit and retries; and the leases
    database              what a connection offers, in one dialect of SQL
    sqlite, postgresql    the two kinds of connection
    round_trips           several statements in one exchange with PostgreSQL
    migrations            the tables, as numbered steps from one format to the next
    values                how users' values are stored

`docs/reference/store-format.md` describes the stored format, which every later release must be able to read.
"""
