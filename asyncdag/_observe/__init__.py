"""Pictures, statistics and traces, made from plans and from what the hosts record."""
