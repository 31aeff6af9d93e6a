"""Semantic search over a folder of text files, and streamed text generation, served over HTTP."""
