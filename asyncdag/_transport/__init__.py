"""Links between loops: sockets, shared memory, polling and heartbeats."""
