"""`asyncdag calls`, which shows the calls in flight, each above the calls that it is waiting for."""

from __future__ import annotations

import argparse

from .._errors import Error
from .._snapshot.outline import DEADLOCK, outline
from .._snapshot.records import ActorRecord
from .._snapshot.snapshot import Snapshot, calls_of
from . import cluster, output


def add_parser(subparsers: output.Subparsers) -> None:
    parser = subparsers.add_parser(
        "calls",
        help="show the calls in flight, and the lines at which they wait",
        description="Show each call in flight, oldest first, with its caller, its state and the line of your code that "
        "it has reached. Beneath a call are the calls that it waits for. Calls at the same line are counted together.",
    )
    parser.add_argument(
        "actor",
        nargs="?",
        metavar="ACTOR",
        help="a class, or an actor's name, pid or id: show only its calls, and those that they wait for",
    )
    parser.add_argument("--stack", action="store_true", help="show all the frames of each call")
    cluster.add_options(parser)
    parser.set_defaults(run=run)


async def run(arguments: argparse.Namespace) -> None:
    snapshot = await cluster.take_snapshot(arguments)
    if arguments.actor is not None:
        snapshot = calls_of(snapshot, _matching(snapshot, arguments.actor))
    if arguments.json:
        output.print_json(snapshot)
    else:
        output.print_lines(outline(snapshot.actors, snapshot.calls, stacks=arguments.stack), alarm=DEADLOCK)


def _matching(snapshot: Snapshot, text: str) -> list[ActorRecord]:
    actors = [actor for actor in snapshot.actors if text in (actor.class_name, actor.name, str(actor.pid), actor.id)]
    if not actors:
        raise Error(f"No actor has the class, name, pid or id {text!r}. Run `asyncdag actors` to list them.")
    return actors
