"""Stores of released formats that have keyed actors, and the programs that made them. Never change either."""
