"""The handshake that opens a connection, in which each end proves that it knows the actor's secret.

    listener: challenge
    dialler:  challenge, proof, greeting    (together, the "opening")
    listener: proof

Each proof is an HMAC of both challenges and the greeting, so a proof cannot be replayed on another connection. Every
part has a fixed size, and nothing is parsed before its proof has been checked.
"""

from __future__ import annotations

import hmac
import json
import secrets
from typing import NamedTuple

TIME_LIMIT = 5.0
CHALLENGE_SIZE = PROOF_SIZE = 32
OPENING_SIZE = 1024
"""The number of bytes that a listener reads from a dialler before the dialler is authenticated."""
_GREETING_SIZE = OPENING_SIZE - CHALLENGE_SIZE - PROOF_SIZE


class HandshakeError(ConnectionError):
    """The peer hung up, or does not know the secret."""


class Greeting(NamedTuple):
    """What a dialler tells the listener about the link that it wants."""

    group: str | None
    """The concurrency group whose loop the dialler wants to reach, or `None` for the default loop."""
    name: str
    """The dialler's name for itself."""
    shares_memory: bool
    """Whether the dialler offers to use shared memory. The listener accepts or declines after sending its proof."""


def new_challenge() -> bytes:
    return secrets.token_bytes(CHALLENGE_SIZE)


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def make_opening(secret: bytes, challenge: bytes, greeting: Greeting) -> tuple[bytes, bytes]:
    """Return the dialler's answer to a challenge, and the proof that the dialler expects back from the listener."""
    ours, text = new_challenge(), json.dumps(greeting).encode().ljust(_GREETING_SIZE)
    transcript = challenge + ours + text
    return ours + _proof(secret, b"dialler", transcript) + text, _proof(secret, b"listener", transcript)


def check_proof(given: bytes, expected: bytes, prover: str) -> None:
    if not hmac.compare_digest(given, expected):
        raise HandshakeError(f"the {prover} does not know the actor's secret")


def check_opening(secret: bytes, challenge: bytes, opening: bytes) -> tuple[Greeting, bytes]:
    """Authenticate a dialler, or raise `HandshakeError`. Return the dialler's greeting, and the proof to send back."""
    theirs, proof, greeting = (
        opening[:CHALLENGE_SIZE],
        opening[CHALLENGE_SIZE:-_GREETING_SIZE],
        opening[-_GREETING_SIZE:],
    )
    transcript = challenge + theirs + greeting
    check_proof(proof, _proof(secret, b"dialler", transcript), "dialler")
    return Greeting(*json.loads(greeting)), _proof(secret, b"listener", transcript)
