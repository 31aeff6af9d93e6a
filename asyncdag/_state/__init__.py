"""Shared state: scopes, remote objects, the task state actor and its journal."""
