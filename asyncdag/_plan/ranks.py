"""The plan of a mesh call, by which rank 0 runs one node on every rank.

To the graph's own plan, a mesh is one actor. Its rank 0 runs each call as an attempt at a second plan, which has a
partition for each rank, and in which rank 0 is also the caller.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .placeholders import Path
from .plan import CALLER, FOR_LATER, GRAPH_IDS, PASS, Carries, Edge, MeshCaller, Node, Partition, Plan, RankPartition
from .templates import Constant, InletPart

_WHOLE: tuple[Path, ...] = ((),)
"""The `Edge.parts` of an edge that carries its source's whole value."""


def ranks_graph_id(graph: int) -> int:
    """Return the id under which the ranks keep their counters and spans for a graph. No graph has that id itself."""
    return graph + GRAPH_IDS


def rank_name(actor: str, rank: int) -> str:
    return f"{actor}, rank {rank}"


def takes_one(node: Node) -> bool:
    """Return whether a node's only argument is exactly the value that its first inlet brings."""
    return node.args == (InletPart(0, 0),) and len(node.inlets[0].parts) == 1 and not (node.kwargs or node.gaps)


def plan_ranks(node: Node, size: int, caller: MeshCaller, *, checked: bool, spans_machines: bool) -> Plan:
    """Return the plan that runs a mesh's node on `size` ranks.

    Each rank has one feed and one output. The feed brings the method's only argument, or else the pair `(args,
    kwargs)`.

    If `checked`, no rank starts the method until all have decoded their arguments. For that, each rank gets a *load*
    node that decodes them, and rank 0 gets a *gate* node that waits for all the load nodes.

    The nodes that run the method all have the id of the mesh's node, because reports and traces identify them by it.
    """
    ids, readonly = itertools.count(), any(edge.readonly for edge in node.inlets)
    run, load, gate = node.id, node.id + 1, node.id + 2

    def edge(source: int, target: int, partitions: tuple[int, int], parts: tuple[Path, ...], name: str) -> Edge:
        return Edge(next(ids), source, target, *partitions, Carries.VALUE if parts else Carries.SIGNAL, parts, name)

    partitions, nodes, feeds, outputs, loaded, opened = [], [], [], [], [], []
    for rank in range(size):
        actor, readers = rank_name(node.actor, rank), list(_readers(node, rank, size))
        only_held = all(reader.carries in FOR_LATER for reader in readers)
        stored = spans_machines and all(reader.to_mesh and reader.parts == _WHOLE for reader in readers)
        partitions.append(Partition(rank, actor, None, rank=RankPartition(rank, caller, only_held, stored)))
        feed = edge(CALLER, load if checked else run, (CALLER, rank), (((False, rank),),), "its arguments")
        feeds.append(feed._replace(readonly=readonly))
        outputs.append(edge(run, CALLER, (rank, CALLER), _WHOLE if readers else (), node.name))
        inlets: tuple[Edge, ...] = (feeds[-1],)
        if checked:
            kept = edge(load, run, (rank, rank), _WHOLE, "its arguments")
            loaded.append(edge(load, gate, (rank, 0), (), actor))
            opened.append(edge(gate, run, (0, rank), (), "the other ranks to have their arguments"))
            nodes.append(
                Node(load, node.name, actor, rank, PASS, (InletPart(0, 0),), {}, inlets, (kept, loaded[-1]), copy=False)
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
        nodes.append(Node(gate, node.name, partitions[0].actor, 0, PASS, (), {}, tuple(loaded), tuple(opened)))
    return Plan(node.name, None, tuple(partitions), tuple(nodes), tuple(feeds), tuple(outputs), Constant(None))


def _readers(node: Node, rank: int, size: int) -> Iterator[Edge]:
    """Yield the node's outlets that may need this rank's result."""
    for edge in node.outlets:
        if any(_selects(path, rank, size) for path in edge.parts):
            yield edge


def _selects(path: Path, rank: int, size: int) -> bool:
    """Return whether a path into the list of all the ranks' results reaches this rank's result."""
    if not path:
        return True
    try:
        chosen = range(size)[path[0][1]]
    except (IndexError, TypeError, ValueError):  # The selection will raise, whatever the results are.
        return False
    return rank in chosen if isinstance(chosen, range) else rank == chosen
