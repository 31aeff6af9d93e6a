"""Pictures, statistics and traces, made from plans and from what actors' loops record."""
