"""The plan by which a mesh's rank 0 runs one node on every rank. Rank 0 is that plan's caller."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .placeholders import Path
from .plans import CALLER, PASS, Carries, Edge, Node, Plan, RanksCaller, RankSite, Site
from .templates import Constant, Slot

_WHOLE: tuple[Path, ...] = ((),)


def ranks_graph(graph: int) -> int:
    """Return the id under which the ranks keep their figures for a graph."""
    return ~graph


def rank_name(actor: str, rank: int) -> str:
    return f"{actor}, rank {rank}"


def takes_one(node: Node) -> bool:
    """Return whether a node's only argument is what its first inlet brings."""
    return node.args == (Slot(0, 0),) and len(node.inlets[0].parts) == 1 and not (node.kwargs or node.gaps)


def plan_ranks(node: Node, size: int, caller: RanksCaller, *, checked: bool, spans_machines: bool) -> Plan:
    """Each rank has one feed, which brings its only argument or else `(args, kwargs)`, and one output.

    If it is `checked`, no rank starts before all have decoded their arguments. The nodes that run the method all have
    the id of the mesh's node, by which reports and traces know them.
    """
    ids, readonly = itertools.count(), any(edge.readonly for edge in node.inlets)
    run, load, gate = node.id, node.id + 1, node.id + 2

    def edge(source: int, target: int, sites: tuple[int, int], parts: tuple[Path, ...], name: str) -> Edge:
        return Edge(next(ids), source, target, *sites, Carries.VALUE if parts else Carries.SIGNAL, parts, name)

    sites, nodes, feeds, outputs, loaded, opened = [], [], [], [], [], []
    for rank in range(size):
        actor, readers = rank_name(node.actor, rank), list(_readers(node, rank, size))
        only_held = all(reader.carries is Carries.HOLD for reader in readers)
        stored = spans_machines and all(reader.to_mesh and reader.parts == _WHOLE for reader in readers)
        sites.append(Site(rank, actor, None, rank=RankSite(rank, caller, only_held, stored)))
        feed = edge(CALLER, load if checked else run, (CALLER, rank), (((False, rank),),), "its arguments")
        feeds.append(feed._replace(readonly=readonly))
        outputs.append(edge(run, CALLER, (rank, CALLER), _WHOLE if readers else (), node.name))
        inlets: tuple[Edge, ...] = (feeds[-1],)
        if checked:
            kept = edge(load, run, (rank, rank), _WHOLE, "its arguments")
            loaded.append(edge(load, gate, (rank, 0), (), actor))
            opened.append(edge(gate, run, (0, rank), (), "the other ranks to have their arguments"))
            nodes.append(
                Node(load, node.name, actor, rank, PASS, (Slot(0, 0),), {}, inlets, (kept, loaded[-1]), copy=False)
            )
            inlets = kept, opened[-1]
        nodes.append(
            Node(
                run,
                node.name,
                actor,
                rank,
                node.method,
                node.args if takes_one(node) else None,
                {},
                inlets,
                (outputs[-1],),
            )
        )
    if checked:
        nodes.append(Node(gate, node.name, sites[0].actor, 0, PASS, (), {}, tuple(loaded), tuple(opened)))
    return Plan(node.name, None, tuple(sites), tuple(nodes), tuple(feeds), tuple(outputs), Constant(None))


def _readers(node: Node, rank: int, size: int) -> Iterator[Edge]:
    """Yield the edges that may need a rank's result."""
    for edge in node.outlets:
        if any(_selects(path, rank, size) for path in edge.parts):
            yield edge


def _selects(path: Path, rank: int, size: int) -> bool:
    if not path:
        return True
    try:
        chosen = range(size)[path[0][1]]
    except (IndexError, TypeError, ValueError):  # the selection will raise, whatever the results are
        return False
    return rank in chosen if isinstance(chosen, range) else rank == chosen
