"""Values and exceptions to bytes and back. No I/O."""
