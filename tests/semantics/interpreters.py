"""Three ways to run a random program: on plain objects, as a fixed graph, and as a graph that awaits."""

import copy
import functools
import operator
from dataclasses import dataclass, field

from support import Boom

from .programs import Fault, Look, Ref, Step
from .values import Ledger, Mark, combine, marks_in, result_of

FAILED = "failed"
"""What a function notes where a wait raised `Boom`, which it catches."""


@dataclass
class Outcome:
    seen: list = field(default_factory=list)
    """What each `Look` gave."""
    value: object = None
    error: BaseException | None = None
    effects: list | None = None
    """The ledger's entries, if its scope outlasts the execution."""


def select(results, ref):
    return functools.reduce(operator.getitem, ref.path, results[ref.name])


def on_plain_objects(program, draws, *, awaits):
    """Run the lines one after another with no fault. `draws` says what each random step draws."""
    outcome, ledger = Outcome(), Ledger()
    results, causes, unseen = {}, {}, set()
    for line in program.lines:
        if isinstance(line, Step):
            causes[line.name] = {cause for name in line.needs for cause in causes[name]}
            if not causes[line.name]:
                results[line.name] = _call(line, [select(results, ref) for ref in line.inputs], ledger, draws)
                if line.fails:
                    causes[line.name] = {line.name}
                    unseen.add(line.name)
        elif isinstance(line, Look) and awaits:
            unseen -= causes[line.ref.name]
            outcome.seen.append(FAILED if causes[line.ref.name] else select(results, line.ref))
    if unseen or any(causes[ref.name] for ref in program.outputs):
        outcome.error = Boom()
    else:
        outcome.value = [select(results, ref) for ref in program.outputs]
    outcome.effects = ledger.read()
    return outcome


def _call(step, inputs, ledger, draws):
    marks = marks_in(inputs)
    if step.effect:
        marks.append(Mark(ledger.write(step.name, combine(step.name, marks) if step.effect == "inputs" else None)))
    if step.nest:
        marks.append(Mark(ledger.write((step.name, "nested"), None)))
    return result_of(step, combine(step.name, marks, draws.get(step.name, 0) if step.draws else None))


def _bind(cast, step, nodes, token, user):
    options = {"readonly": step.readonly, "copy": not step.is_uncopied}
    if step.after is not None:
        options["after"] = nodes[step.after]
    if step.place == "a.side":
        options["concurrency_group"] = "side"
    elif step.place == "spread":
        options["spread"] = True
    elif isinstance(step.key, Ref):
        options["key"] = select(nodes, step.key)
    elif step.place == "keyed":
        options["key"] = user if step.key == "user" else step.key
    handle = cast.handle(step.place)
    method = handle.produce if step.gives == "stream" else handle.perform
    return method.options(**options).bind(token, step, *[select(nodes, ref) for ref in step.inputs])


def as_fixed(program, cast):
    def fixed(token, user):
        nodes = {}
        for step in program.steps:
            nodes[step.name] = _bind(cast, step, nodes, token, user)
        return [select(nodes, ref) for ref in program.outputs]

    return fixed


def as_awaiting(program, cast, outcomes):
    """The function notes what it sees in `outcomes`, which has an entry for each execution."""
    last_uses = _last_uses(program)
    kept = []

    async def awaiting(token, user):
        nodes, seen = {}, outcomes[token[1]].seen
        if not program.drops:
            kept.append(nodes)
        for number, line in enumerate(program.lines):
            if isinstance(line, Step):
                nodes[line.name] = _bind(cast, line, nodes, token, user)
            elif isinstance(line, Look):
                try:
                    seen.append(copy.deepcopy(await select(nodes, line.ref)))
                except Boom:
                    seen.append(FAILED)
            elif isinstance(line, Fault) and token[1] == 0:
                await cast.witness.pass_through(token, ("line", number))
            if program.drops:
                nodes = {name: node for name, node in nodes.items() if last_uses[name] > number}
        return [select(nodes, ref) for ref in program.outputs]

    return awaiting


def _last_uses(program):
    uses = {}
    for number, line in enumerate(program.lines):
        if isinstance(line, Step):
            uses |= dict.fromkeys([line.name, *line.needs], number)
        elif isinstance(line, Look):
            uses[line.ref.name] = number
    return uses | dict.fromkeys([ref.name for ref in program.outputs], len(program.lines))
