"""`RetryBudget`, which counts one execution's retries and knows which failures cost none."""

from __future__ import annotations

import random
from collections.abc import Set

from .._parts import parts
from .quarantine import Quarantines, Suspect
from .recovery import Crash, FailureReport, RetryPolicy, RetryVerdict, decide

_JITTER = random.SystemRandom()  # The global generator belongs to the user, who may have seeded it.
_MAX_EXCUSES = 20
"""How many deaths an execution can be excused before each costs a retry. Narrowing down 10,000 suspects takes 7."""


class RetryBudget:
    """The retries of one execution.

    A retry is free in two cases. A failure is *covered* if an earlier retry was for the same event, as when one death
    fails several subgraphs. A death is *excused* if another execution may have caused it. The executions that were in
    flight together then go into a `Quarantine`, which finds the culprit.
    """

    __slots__ = ("_excuses", "_in_rounds", "_incarnations", "_policy", "_round_of_fault", "round", "spent", "suspect")

    def __init__(self, policy: RetryPolicy, *, in_rounds: bool = False) -> None:
        """With `in_rounds`, one retry covers the failures of everything that was in flight before it.

        This lets a fixed graph that runs as several subgraphs count its retries as if it were one attempt.
        """
        self.spent = 0
        """How many retries count against `RetryPolicy.retries`."""
        self.round = 0
        """How many retries there have been, including the excused ones."""
        self.suspect: Suspect | None = None
        """The execution's place in a quarantine."""
        self._policy = policy
        self._in_rounds = in_rounds
        self._incarnations: Set[str] = frozenset()
        """The ended incarnations for which there has been a retry already."""
        self._round_of_fault = self._excuses = 0
        """The round that the latest fault began, and how many deaths have been excused."""

    def judge_failure(self, failure_report: FailureReport, *, own_scope: bool) -> RetryVerdict:
        """Decide what follows a failure, count the retry, and put the execution in quarantine if it is a suspect."""
        covered = self._is_covered(failure_report)
        excused = not covered and self._is_bystander(failure_report.crash)
        if not (covered or excused) and failure_report.crash is not None and failure_report.crash.is_final:
            # This execution is taken for the cause, and the replica stays dead. Such replicas are too scarce to risk
            # more of them, so charge the execution for the deaths that it was excused.
            self.spent, self._excuses = self.spent + self._excuses, 0
        verdict = decide(self._policy, failure_report, self.spent, free=covered or excused, own_scope=own_scope)
        if verdict is RetryVerdict.GIVE_UP or verdict is RetryVerdict.RESEND or covered:
            return verdict
        self.round += 1
        self.spent += not excused
        self._excuses += excused
        if failure_report.failure.is_fault:
            self._incarnations, self._round_of_fault = self._incarnations | failure_report.incarnations, self.round
        if (
            (crash := failure_report.crash) is not None
            and crash.age is not None
            and (crash.others_in_flight or self.suspect)
        ):
            quarantine = parts[Quarantines].of(crash.actor)
            self.suspect = quarantine.enter(
                self.suspect, crash.age, frozenset(failure_report.incarnations), alone=crash.is_final
            )
        return verdict

    def _is_covered(self, failure_report: FailureReport) -> bool:
        """Return whether an earlier retry was for the same event. One fault costs one retry, whatever it fails."""
        if self._in_rounds and failure_report.round < self.round:
            return True
        if not failure_report.failure.is_fault:
            return False
        return (
            failure_report.incarnations <= self._incarnations
            if failure_report.incarnations
            else failure_report.round < self._round_of_fault
        )

    def _is_bystander(self, crash: Crash | None) -> bool:
        """Return whether to excuse a death, because another execution may have killed the actor."""
        if crash is None or not crash.others_in_flight or self._excuses >= _MAX_EXCUSES:
            return False
        return crash.age is None or self.suspect is None or not self.suspect.is_alone()

    def delay(self) -> float:
        """Return the seconds of backoff before the next attempt."""
        return self._policy.delay(max(self.spent, 1), _JITTER.random())

    def close(self) -> None:
        if self.suspect is not None:
            self.suspect.leave()
