"""Each end accepts only a proof of the secret that was made for this very connection."""

import pytest

from asyncdag._wire.handshake import (
    CHALLENGE_SIZE,
    OPENING_SIZE,
    PROOF_SIZE,
    Greeting,
    HandshakeError,
    check_opening,
    check_proof,
    make_opening,
    new_challenge,
)

SECRET, OTHER_SECRET = b"s" * 32, b"t" * 32
CHALLENGE = b"c" * CHALLENGE_SIZE
GREETING = Greeting("gpu", "name", shares_memory=True)


@pytest.mark.parametrize("group", [None, "gpu", "\N{GRINNING FACE}" * 64], ids=["default", "named", "longest"])
def test_ends_that_share_the_secret_accept_each_other(group):
    greeting = Greeting(group, "0123456789abcdef/0123456789abcdef", shares_memory=False)
    opening, expected = make_opening(SECRET, CHALLENGE, greeting)
    assert len(opening) == OPENING_SIZE and len(expected) == PROOF_SIZE and SECRET not in opening
    assert check_opening(SECRET, CHALLENGE, opening) == (greeting, expected)
    check_proof(expected, expected, "listener")


def test_a_dialler_with_another_secret_is_refused():
    opening, _ = make_opening(OTHER_SECRET, CHALLENGE, GREETING)
    with pytest.raises(HandshakeError, match="the dialler does not know"):
        check_opening(SECRET, CHALLENGE, opening)


def test_an_opening_is_of_no_use_on_another_connection():
    opening, _ = make_opening(SECRET, new_challenge(), GREETING)
    with pytest.raises(HandshakeError):
        check_opening(SECRET, new_challenge(), opening)


def test_a_change_to_any_byte_of_an_opening_is_refused_before_it_is_parsed():
    opening, _ = make_opening(SECRET, CHALLENGE, GREETING)
    for at in range(OPENING_SIZE):
        with pytest.raises(HandshakeError):
            check_opening(SECRET, CHALLENGE, opening[:at] + bytes([opening[at] ^ 1]) + opening[at + 1 :])


@pytest.mark.parametrize("length", [0, CHALLENGE_SIZE + PROOF_SIZE, OPENING_SIZE - 1])
def test_an_opening_that_stops_short_is_refused(length):
    opening, _ = make_opening(SECRET, CHALLENGE, GREETING)
    with pytest.raises(HandshakeError):
        check_opening(SECRET, CHALLENGE, opening[:length])


def test_a_listener_cannot_repeat_an_earlier_proof_or_echo_the_diallers():
    _, earlier = make_opening(SECRET, CHALLENGE, GREETING)
    opening, expected = make_opening(SECRET, CHALLENGE, GREETING)
    for proof in (earlier, opening[CHALLENGE_SIZE:][:PROOF_SIZE], b""):
        with pytest.raises(HandshakeError, match="the listener does not know"):
            check_proof(proof, expected, "listener")
