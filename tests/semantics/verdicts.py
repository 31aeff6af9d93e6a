"""Judges what an execution did by what the plain objects do, and by the faults that it met."""

import collections

from support import Boom, Flaky

import asyncdag

from .actors import Forgotten
from .interpreters import FAILED, on_plain_objects
from .programs import Look, Ref, Step
from .values import marks_in


def complaints(report):
    """Yield a sentence for each rule that the execution broke."""
    outcome = report.outcome
    # A wait that raised `Boom` stands for every failure behind it, so a node there may have been lost unnoticed.
    is_whole = outcome.error is None and not (FAILED in outcome.seen and _retries_needed(report))
    marks = marks_in([outcome.seen, outcome.value, outcome.effects if is_whole else None])
    draws = {pair for mark in marks for pair in mark.draws}
    if mixed := _repeated(name for name, _ in draws):
        yield f"It mixes several results of the steps {mixed}."
        return

    plain = on_plain_objects(report.program, dict(draws), awaits=report.awaits)
    if outcome.seen != plain.seen[: len(outcome.seen)]:
        yield f"The function saw {_brief(outcome.seen)}, but on plain objects it sees {_brief(plain.seen)}."
    if outcome.error is None and (plain.error or outcome.value != plain.value):
        yield f"It gave {_brief(outcome.value)}, but plain objects give {_brief(plain.error or plain.value)}."
    if outcome.error is not None and not _is_explained(outcome.error, report, plain):
        yield f"No fault explains {outcome.error!r}, after {len(report.ended_incarnations)} deaths."

    if outcome.effects is not None:
        if repeated := _repeated(label for label, _ in outcome.effects):
            yield f"The effects of the steps {repeated} happened more than once."
        elif is_whole and dict(outcome.effects) != dict(plain.effects):
            yield f"Its effects are {outcome.effects}, but on plain objects they are {plain.effects}."
    yield from _complaints_about_runs(report)


def _complaints_about_runs(report):
    ids = {label: {visit.step_id for visit in visits} for label, visits in report.visits.items()}
    if changed := [label for label, own in ids.items() if len(own) > 1]:
        yield f"The steps {changed} had another id when they ran again."
    if shared := _repeated(id for own in ids.values() for id in own):
        yield f"Several steps had the ids {shared}."
    again = [step.name for step in report.program.steps if _runs(report, step.name) > 1]
    if again and not (report.program.retries and _retries_needed(report)):
        yield f"The steps {again} ran again, with no retry to allow it or no fault to cause it."


def _is_explained(error, report, plain):
    if isinstance(error, Boom):
        return plain.error is not None
    if isinstance(error, Flaky):
        return _retries_needed(report) > report.program.retries
    if isinstance(error, asyncdag.ActorDiedError):
        return bool(report.ended_incarnations) and _retries_needed(report) > report.program.retries
    if isinstance(error, Forgotten):
        return _died_with_its_process(report, *error.args)
    if isinstance(error, asyncdag.RecoveryFailed):
        again = [step for step in report.program.steps if _runs(report, step.name) > 1]
        return any(_cannot_be_taken_back(report, step) for step in again) or _lost_a_spoilt_value(report)
    return type(error) is asyncdag.Error and report.awaits and _reads_a_spoilt_value(report.program)


def _runs(report, label):
    return len(report.visits.get(label, ()))


def _retries_needed(report):
    """Return the most that the faults can have cost. A death costs one, and one more for each call that it failed."""
    steps = report.program.steps
    nests = [step for step in steps if step.nest]
    flakes = sum(min(step.flakes, _runs(report, step.name)) for step in steps)
    flakes += sum(min(step.nest.flakes, _runs(report, (step.name, "nested"))) for step in nests)
    return flakes + len(report.ended_incarnations) * (1 + len(nests))


def _died_with_its_process(report, storer, replica):
    """Without retries, a node may find a new incarnation of the note's replica, but never another replica."""
    lost = [visit for visit in report.visits.get(storer, ()) if visit.incarnation in report.ended_incarnations]
    return any(report.program.retries or visit.actor == replica for visit in lost)


def _cannot_be_taken_back(report, step):
    """Tell whether the first result of a step that ran again may differ, and may have left a trace for good."""
    program = report.program
    derived = program.made_from(step.name)
    if step.draws and any(other.effect == "inputs" for other in program.steps if other.name in derived - {step.name}):
        return True
    may_differ = step.draws or step.gives == "stream" or step.is_uncopied
    if not (report.awaits and may_differ):
        return False
    shown = [line.ref for line in program.lines if isinstance(line, Look)]
    shown += [other.key for other in program.steps if isinstance(other.key, Ref)]
    # The caller supplies a value that it has whole, so that alone is no reason to fail.
    supplied = None if step.is_uncopied else Ref(step.name)
    return program.drops or any(ref.name in derived and ref != supplied for ref in shown)


def _lost_a_spoilt_value(report):
    """A value that is known to differ may fail the execution before its step has run again."""
    doomed = [step for step in report.program.steps if step.gives == "stream" or step.is_uncopied]
    return bool(_retries_needed(report)) and any(_cannot_be_taken_back(report, step) for step in doomed)


def _reads_a_spoilt_value(program):
    """Tell whether the function waits while a reader ruins a `copy=False` value, and then reads that value again."""
    places = {step.name: step.place for step in program.steps if step.gives == "uncopied"}
    handed_over, spoilt = set(), set()
    for line in program.lines:
        if isinstance(line, Step):
            if line.reads & spoilt:
                return True
            handed_over |= {name for name in line.reads if places.get(name) == line.place and not line.readonly}
        elif isinstance(line, Look) and line.ref.name in spoilt:
            return True
        else:
            spoilt |= handed_over
    return any(ref.name in spoilt for ref in program.outputs)


def _repeated(items):
    return [item for item, count in collections.Counter(items).items() if count > 1]


def _brief(value):
    if isinstance(value, list):
        return [_brief(item) for item in value]
    return [mark.number for mark in marks_in(value)] or repr(value)
