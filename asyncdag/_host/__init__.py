"""Inside an actor: its loops, their limits and context, and the calls that run on them."""
