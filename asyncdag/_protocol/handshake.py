"""The first bytes of a connection, in which each end proves that it knows the actor's secret.

    listener: challenge
    dialler:  challenge, proof, greeting
    listener: proof

Each proof is an HMAC of both challenges and the greeting, so none is of any use on another connection. Every part has
a fixed size, and nothing is parsed before its proof has been checked.
"""

from __future__ import annotations

import hmac
import json
import secrets
from typing import NamedTuple

TIME_LIMIT = 5.0
CHALLENGE_SIZE = PROOF_SIZE = 32
OPENING_SIZE = 1024
"""All that is read from a dialler that has not proved itself."""
_GREETING_SIZE = OPENING_SIZE - CHALLENGE_SIZE - PROOF_SIZE


class HandshakeError(ConnectionError):
    """The peer hung up, or does not know the secret."""


class Greeting(NamedTuple):
    group: str | None
    """Whose loop the dialler wants."""
    name: str
    shares_memory: bool
    """An offer, which the listener accepts or declines after its proof."""


def new_challenge() -> bytes:
    return secrets.token_bytes(CHALLENGE_SIZE)


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def make_opening(secret: bytes, challenge: bytes, greeting: Greeting) -> tuple[bytes, bytes]:
    """Return the dialler's answer to a challenge, and the proof that the listener must give for it."""
    ours, text = new_challenge(), json.dumps(greeting).encode().ljust(_GREETING_SIZE)
    transcript = challenge + ours + text
    return ours + _proof(secret, b"dialler", transcript) + text, _proof(secret, b"listener", transcript)


def check_proof(given: bytes, expected: bytes, prover: str) -> None:
    if not hmac.compare_digest(given, expected):
        raise HandshakeError(f"the {prover} does not know the actor's secret")


def check_opening(secret: bytes, challenge: bytes, opening: bytes) -> tuple[Greeting, bytes]:
    """Return the dialler's greeting, and the listener's proof."""
    theirs, proof, greeting = (
        opening[:CHALLENGE_SIZE],
        opening[CHALLENGE_SIZE:-_GREETING_SIZE],
        opening[-_GREETING_SIZE:],
    )
    transcript = challenge + theirs + greeting
    check_proof(proof, _proof(secret, b"dialler", transcript), "dialler")
    return Greeting(*json.loads(greeting)), _proof(secret, b"listener", transcript)
