"""Inside an actor: loops, limits, context, calls, streams and batches."""
