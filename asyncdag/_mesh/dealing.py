"""On rank 0: from the payloads that a node's edges bring, to that of each rank's arguments.

Only a payload that has to be taken apart is decoded here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._actor.nodes import arguments
from .._actor.packing import packer
from .._actor.scattering import SPLITS, RankArguments, Share, check_indexed
from .._codec.failures import unreadable
from .._codec.payloads import BufferPayload, ByReference, Payload
from .._codec.values import decode, is_marked
from .._graph.plans import Carries, Edge, Node
from .._graph.ranks import takes_one


class Dealer:
    def __init__(self, node: Node, size: int) -> None:
        self._node = node
        self._size = size
        self._as_it_comes = node.args is None or takes_one(node)
        readonly = any(edge.readonly for edge in node.inlets)
        # As if they were a node's results, since nothing else has the arguments, and so their memory may be passed on.
        edges = [Edge(0, 0, 0, 0, 0, Carries.VALUE, (((False, rank),),), readonly=readonly) for rank in range(size)]
        self._pack = packer(edges, f"An argument of {node.name}")

    def deal(self, payloads: Sequence[Payload]) -> list[Payload]:
        node, size = self._node, self._size
        if self._as_it_comes and type(payloads[0]) not in (BufferPayload, ByReference) and not is_marked(payloads[0]):
            return [payloads[0]] * size
        values = [*map(self._open, node.inlets, payloads)]
        common = values[0] if self._as_it_comes else arguments(node, values)
        if not (splits := SPLITS.get()):
            return self._pack([common] * size)
        SPLITS.set(())
        for split in splits:
            if (count := len(check_indexed(split.values))) != size:
                raise ValueError(
                    f"{node.name} runs on {size} ranks, but scatter was given {count} values. Give it one for each."
                )
            try:
                split.values = [split.values[rank] for rank in range(size)]
            except LookupError as error:
                raise ValueError(f"scatter takes values[rank], but {node.name} was given none at {error}.") from None
        return self._pack([RankArguments(common, splits, rank) for rank in range(size)])

    def _open(self, edge: Edge, payload: Payload) -> Any:
        if edge.has_gaps:
            return payload
        whole = len(edge.parts) == 1 and not self._node.gaps
        if whole and type(payload) in (tuple, BufferPayload) and not is_marked(payload):
            return Share(payload)
        try:
            return decode(payload)
        except Exception as error:
            raise unreadable(f"An argument of {self._node.name}", error) from error
