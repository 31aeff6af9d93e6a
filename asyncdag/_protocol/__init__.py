"""What links carry: messages, frames, the handshake and credit. No I/O."""
