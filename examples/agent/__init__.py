"""A support agent that survives the death of its server. See `python -m examples.agent --help`."""
