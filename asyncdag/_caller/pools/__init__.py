"""Pools: their members, and how a change of those reaches the copies in other processes."""
