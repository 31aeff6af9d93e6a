"""Values and messages between loops: the codec, frames, links and shared memory."""
