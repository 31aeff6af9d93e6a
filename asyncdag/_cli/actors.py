"""`asyncdag actors`, which lists a cluster's actors with the load on their loops."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from .._plan.ranks import rank_name
from .._runtime.limiter import UNLIMITED
from .._snapshot.outline import troubles
from .._snapshot.records import ActorRecord
from . import cluster, output

_COLUMNS = ("class", "name", "pool", "state", "node", "pid", "restarts", "memory", "loop", "running", "waiting")
_NUMERIC = ("pid", "restarts", "memory", "running", "waiting", "keys")


def add_parser(subparsers: output.Subparsers) -> None:
    parser = subparsers.add_parser(
        "actors",
        help="list the actors, and those that Ray has no room for",
        description="List every actor, replica, rank and host, with the running and waiting calls on each loop. "
        "For an actor that Ray cannot place, say why.",
    )
    cluster.add_options(parser)
    parser.set_defaults(run=run)


async def run(arguments: argparse.Namespace) -> None:
    snapshot = await cluster.take_snapshot(arguments)
    if arguments.json:
        output.print_json({"actors": snapshot.actors})
    elif not snapshot.actors:
        output.print_lines(["This Ray has no asyncdag actors."])
    else:
        rows = [row for actor in snapshot.actors for row in _rows(actor)]
        has_hosts = any(actor.keys is not None for actor in snapshot.actors)
        output.print_table(output.table((*_COLUMNS, "keys") if has_hosts else _COLUMNS, rows, numeric=_NUMERIC))
        output.print_lines(troubles(snapshot.actors))


def _rows(actor: ActorRecord) -> Iterator[list[object]]:
    """Yield a row for each of an actor's loops, of which the first also describes the actor."""
    kind = actor.class_name if actor.rank is None else rank_name(actor.class_name, actor.rank)
    node = actor.node and f"{actor.host} {actor.node[:6]}"  # Several nodes can have one address.
    memory = actor.memory and f"{actor.memory / 2**20:,.0f} MiB"
    pools = " ".join(pool[:6] for pool in actor.pools)
    cells: list[object] = [kind, actor.name, pools, actor.state, node, actor.pid, actor.restarts, memory]
    if not actor.loops:
        yield cells
    for loop in actor.loops:
        keys = [] if actor.keys is None else [f"{actor.keys:,}"]
        running = loop.running if loop.limit >= UNLIMITED else f"{loop.running}/{loop.limit}"
        yield [*cells, loop.group or "default", running, loop.waiting, *keys]
        cells = [None] * len(cells)
