"""Chooses the ledger for a call that a retry may repeat. This module does no I/O.

A call normally goes in the ledger of its outermost retrier. But a task can outlive that retrier, whose answers may then
have been dropped. The next retrier inwards takes its place only if no other attempt of the ended retrier can have made
the same call. If that cannot be established, the call is refused, since it might take effect twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

from .._errors import Error, RecoveryFailed
from .._wire.contexts import Ending
from .answers import ScopeAnswers
from .journal import Ledger


class NoRetrierLeft(Error):
    """Tells the caller to send a call again without an idempotency key. The call has not run, and no retry is left."""


def choose_ledger(
    answers: ScopeAnswers,
    key: Hashable,
    attempts: Sequence[tuple[Ledger, int]],
    endings: Mapping[Ledger, Ending],
    *,
    resent: bool,
    what: str,
) -> Ledger:
    """Return the ledger for a call, and pin it with the ledgers of the call's nested retriers.

    Args:
        answers: The answers of the call's scope.
        key: The call's idempotency key.
        attempts: The ledger and the attempt number of each of the call's retriers, outermost first.
        endings: What is known of the retriers that have ended.
        resent: Whether the call may have been sent before, on a link that was lost.
        what: The call's name, for error messages.

    Raises:
        NoRetrierLeft: Every retrier has ended, and the call cannot be a repeat.
        RecoveryFailed: There is no way to tell whether the call is a repeat.
    """
    chain = [ledger for ledger, _ in attempts]
    if not answers.lapsed.isdisjoint(chain):
        raise cannot_tell(what, "the process that retries it has been out of reach for too long")
    for position, (ledger, attempt) in enumerate(attempts):
        ending = endings.get(ledger)
        if ending is None:
            nested = chain[position:]
            while nested[-1] in endings:
                nested.pop()
            for outer, inner in itertools.pairwise(nested):
                answers.pin(outer, inner)
            answers.ledgers.setdefault(ledger, set())
            return ledger
        # This retrier has ended. If it may have been retried, use its ledger for as long as that is still pinned.
        if ending.last_attempt != 0 and ledger in answers.ledgers:
            return ledger
        if attempt != ending.last_attempt or (attempt and ending.had_effects):
            raise cannot_tell(what, "the work that calls it has outlived an execution that may have been retried")
    if not resent:
        raise NoRetrierLeft
    if key in answers.entries:
        return answers.entries[key].ledger
    raise cannot_tell(what, "its link was lost, and the execution that started the caller has ended")


def cannot_tell(what: str, reason: str) -> RecoveryFailed:
    return RecoveryFailed(
        f"There is no telling whether {what} has taken effect already, so the call is refused: {reason}. Await such "
        "work in its node, or start work that is no part of the node with create_task(..., context=Context()), "
        "or with Context().run(thread.start)."
    )
