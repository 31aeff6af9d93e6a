"""Graphs as data: placeholders, tracing, checks and retry decisions. No I/O."""
