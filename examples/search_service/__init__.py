"""Retrieval over a folder of text files, and generation from what it finds, served over HTTP."""
