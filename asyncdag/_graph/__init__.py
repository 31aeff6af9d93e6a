"""Placeholders, tracing, plans and retry decisions. No I/O."""
