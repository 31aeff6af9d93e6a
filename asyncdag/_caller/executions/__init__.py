"""Executions: admission, scopes, retries, streams and map."""
