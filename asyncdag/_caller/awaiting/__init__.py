"""Executions of a function that awaits. Its nodes go in pieces, each an attempt at a plan that is cached by shape."""
