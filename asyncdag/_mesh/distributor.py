"""`Distributor`, which runs on rank 0 and turns the inputs of a mesh's node into the arguments of each rank.

Payloads are forwarded still encoded wherever possible. Rank 0 decodes only a payload that it has to take apart, such as
one that holds a `scatter`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._plan.plan import Carries, Edge, Node
from .._plan.ranks import takes_one
from .._runtime.packer import packer
from .._wire.failures import unreadable
from .._wire.payloads import BufferPayload, ByReference, Payload
from .._wire.values import decode, is_marked
from .._worker.bound_node import arguments
from .._worker.scatter import SPLITS, RankArguments, Share, check_indexed


class Distributor:
    """Makes the ranks' arguments for the calls of one node, in a mesh of `size` ranks."""

    def __init__(self, node: Node, size: int) -> None:
        self._node = node
        self._size = size
        self._passes_through = node.args is None or takes_one(node)
        """Whether the node's first input is already what a rank needs: its only argument, or `(args, kwargs)`."""
        readonly = any(edge.readonly for edge in node.inlets)
        # Pack the arguments as if they were a node's result, with one edge for each rank. Nothing else refers to them,
        # so their shared memory can be handed on without a copy.
        edges = [Edge(0, 0, 0, 0, 0, Carries.VALUE, (((False, rank),),), readonly=readonly) for rank in range(size)]
        self._pack = packer(edges, f"An argument of {node.name}")

    def distribute(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Take one payload for each of the node's inputs, and return one payload for each rank.

        Raises `ValueError` if a `scatter` does not have exactly one value for each rank.
        """
        node, size = self._node, self._size
        if (
            self._passes_through
            and type(payloads[0]) not in (BufferPayload, ByReference)
            and not is_marked(payloads[0])
        ):
            return [payloads[0]] * size
        values = [*map(self._unwrap, node.inlets, payloads)]
        common = values[0] if self._passes_through else arguments(node, values)
        # Decoding has added each `scatter` among the arguments to `SPLITS`.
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

    def _unwrap(self, edge: Edge, payload: Payload) -> Any:
        """Return what stands for one input among the arguments. If it is passed on whole, it can stay encoded."""
        if edge.has_gaps:
            return payload
        whole = len(edge.parts) == 1 and not self._node.gaps
        if whole and type(payload) in (tuple, BufferPayload) and not is_marked(payload):
            return Share(payload)
        try:
            return decode(payload)
        except Exception as error:
            raise unreadable(f"An argument of {self._node.name}", error) from error
