"""The public face of a compiled graph."""
