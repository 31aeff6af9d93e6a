"""`SubgraphBuilder`, which collects the steps of one subgraph while the bind buffer is cut, and then builds it."""

from __future__ import annotations

from collections.abc import Sequence

from ..._plan.plan import Carries
from ..._plan.planner import MAX_AFFINITIES
from ..._plan.shapes import FrozenPath, MethodUse, Source
from ..._wire.contexts import StepRuns
from ..._wire.payloads import Payload
from .delivery import Delivery
from .held_value import HeldValue, Recall
from .keys import KeyWatcher
from .sender import BindContext, SubgraphSpec
from .states import DONE
from .step import AFTER, Ref, Step
from .subgraph import Subgraph

_MAX_RUNS = 32
"""Limits the size of a subgraph's messages, each of which lists its step numbers as runs of consecutive numbers."""
_MAX_STEPS_WITH_RETRIES = 8
"""Limits memory: with retries, the loops cache the output of every node of a subgraph until it is retired."""
_BACKUP_DEPTH = 16
"""With retries, one value in this many along a chain is backed up, so that the earlier ones can be released."""
_MAX_DEPTH = 1024
"""A chain of values that can have no backups has its lineage cut at this length, or sooner if its inputs are large."""

_EMPTY_BIND_CONTEXT = BindContext()
_HOLD = (Carries.HOLD,)
_new_tuple = tuple.__new__  # Faster than a named tuple's own `__new__`, which is written in Python.


def _consumes(step: Step) -> bool:
    """Return whether a step makes an ordinary value out of a single-use one.

    With retries such a step ends its subgraph, so that a retry of a later node does not have to run it again.
    """
    return not _is_single_use(step.use) and any(_is_single_use(source.use) for source, _, _ in step.inputs)


def _is_single_use(use: MethodUse) -> bool:
    """Return whether reading a method's result may use it up, as with a stream or a `copy=False` object."""
    return use.streams or not use.copy


class SubgraphBuilder:
    """A subgraph that is being assembled, backwards, from the steps that lead only to its last step or to one fetch."""

    __slots__ = ("_run_breaks", "bound", "steps", "subgraph", "wanted")

    def __init__(self, subgraph: Subgraph, wanted: Sequence[Ref]) -> None:
        self.subgraph = subgraph
        self.wanted = wanted
        """The refs whose values the subgraph brings to the function."""
        self.steps: list[Step] = []
        """In reverse order of binding, so the subgraph's last step comes first."""
        self.bound: Sequence[tuple[Sequence[Ref], Payload]] = ()
        """The inputs and constants that `build` has taken from each step, kept for `BindBuffer.split_failed`."""
        self._run_breaks = 0
        """How many times the steps' numbers have failed to be consecutive."""
        if wanted:
            subgraph.delivery = Delivery()

    def can_add(self, step: Step, retries: bool) -> bool:
        """Return whether a step that only this builder reads may join it.

        Ask only once, as this counts `_run_breaks`.
        """
        if not (steps := self.steps):
            return True
        if step.bind_context is not steps[0].bind_context or (
            retries and (len(steps) >= _MAX_STEPS_WITH_RETRIES or _consumes(step))
        ):
            return False
        if step.use.keyed and len(steps) >= MAX_AFFINITIES:
            # Every message of the subgraph carries a choice of replica for each key, so their number is limited.
            return False
        if step.number + 1 == steps[-1].number:
            return True
        self._run_breaks += 1
        return self._run_breaks < _MAX_RUNS

    def note_reads(self, refs: Sequence[Ref], apart: bool) -> None:
        """Record this builder as a reader of those steps in `refs` that are still in the bind buffer.

        With `apart`, which is set if there are retries, several steps that would run side by side get subgraphs of
        their own. A retry of one then leaves the others alone.
        """
        apart = apart and len({step for step, _, _ in refs}) > 1
        for step, _, _ in refs:
            if step.subgraph is None:
                step.reader = self if not apart and (step.reader is False or step.reader is self) else True

    def has_false_dependency(self) -> bool:
        """Return whether the subgraph waits for an unfinished subgraph that one of its steps does not need.

        If that subgraph failed, this one would fail as a whole, including the step that could have run. It is enough to
        check the roots, which are the steps that read no other step of this subgraph.
        """
        subgraph, counts_of_roots, awaited_by_any = self.subgraph, [], set()
        for step in self.steps:
            sources = {source.subgraph for source, _, _ in step.inputs}
            awaited = {source for source in sources if source and source is not subgraph and source.state is not DONE}
            if step.use.keyed and type(step.key) is Subgraph:
                awaited.add(step.key)
            awaited_by_any |= awaited
            if subgraph not in sources:
                counts_of_roots.append(len(awaited))
        return any(count < len(awaited_by_any) for count in counts_of_roots)

    def build(self) -> None:
        """Give the subgraph its `SubgraphSpec`, and register it as a reader of its sources."""
        subgraph, steps = self.subgraph, self.steps
        sender, uses, constants, cells = subgraph.sender, [], [], []
        words: list[object] = [len(self.wanted)]
        for step, path, cell in self.wanted:
            words += (False, step.index, path) if step.subgraph is subgraph else self._recall(step, path, cell, None)
            cells.append(cell)
        if (delivery := subgraph.delivery) is not None:
            delivery.cells = cells
            if len(cells) == 1 and not path and step.subgraph is not None and not step.use.streams:
                delivery.whole = step.subgraph.held
        if len(steps) > 1 and not subgraph.scheduler.returned:
            subgraph.builder, self.bound = self, [(call.inputs, call.constants) for call in steps]
        keyed = False
        for call in steps:
            use = call.use
            words += use.key, call.form
            for step, path, cell in call.inputs:
                words += (False, step.index, path) if step.subgraph is subgraph else self._recall(step, path, cell, use)
            keyed |= use.keyed
            uses.append(use)
            constants.append(call.constants)
            call.inputs, call.constants = (), None
        if keyed:
            self._set_up_keys()
        recalls: Sequence[Recall] = ()
        if subgraph.sources:
            recalls = [*subgraph.sources.values()]
            uses += [recall.held.use for recall in reversed(recalls)]
        runs: StepRuns = ()
        bind_context = _EMPTY_BIND_CONTEXT
        if steps:
            subgraph.size, subgraph.has_calls = len(steps), True
            first, bind_context = steps[-1].number, steps[0].bind_context
            if self._run_breaks:
                runs = self._step_runs(len(recalls))
            elif first != len(recalls):
                runs = ((len(recalls), first),)
        sender.spec = _new_tuple(SubgraphSpec, (tuple(words), uses[::-1], constants[::-1], recalls, runs, bind_context))
        if subgraph.held is not None:
            self._set_up_held_value(subgraph.held, recalls)

    def _set_up_keys(self) -> None:
        """Give the sender the routing keys that are known, and watch the fetches that bring the rest."""
        keys = {step.index: step.key for step in self.steps if step.use.keyed}
        self.subgraph.sender.keys = {call: key for call, key in keys.items() if not isinstance(key, Subgraph)}
        if pending := {call: key for call, key in keys.items() if isinstance(key, Subgraph)}:
            self.subgraph.keys = KeyWatcher(self.subgraph, pending)

    def _step_runs(self, first_node: int) -> StepRuns:
        """Return the map from plan nodes to step numbers. `first_node` is the first node after the recall nodes."""
        runs, offset = [], 0
        for node, step in enumerate(reversed(self.steps), first_node):
            if step.number - node != offset:
                offset = step.number - node
                runs.append((node, step.number))
        return tuple(reversed(runs))

    def _set_up_held_value(self, held: HeldValue[Subgraph], recalls: Sequence[Recall]) -> None:
        """Have the last node's value held. With retries, also choose whether the caller gets its digest or a backup."""
        subgraph, use, retry_info = self.subgraph, held.use, held.retry_info
        subgraph.sender.for_later = _HOLD
        held.origin = subgraph.sender.number, len(recalls) + subgraph.size - 1
        if use.streams:
            held.streams_read = [recall.held for recall in recalls if recall.held.use.streams]
        if not subgraph.scheduler.executor.caches_outputs:
            return
        depth = subgraph.size + max([recall.held.retry_info.depth for recall in recalls], default=0)
        if _is_single_use(use):
            retry_info.lineage_cut = depth >= _MAX_DEPTH
            retry_info.depth = 0 if retry_info.lineage_cut else depth
        elif subgraph.delivery is None:
            # With a delivery neither would be needed, as the caller is about to get the whole value anyway.
            backs_up = depth >= _BACKUP_DEPTH and not subgraph.scheduler.executor.is_fixed_graph
            subgraph.sender.for_later = Carries.HOLD, Carries.BACKUP if backs_up else Carries.DIGEST
            retry_info.depth = 0 if backs_up else depth

    def _recall(self, step: Step, path: FrozenPath, cell: object, reader: MethodUse | None) -> Source:
        """Note that the subgraph reads a part of another subgraph's value, and return where its plan gets that part.

        `reader` is the method that takes the part, or `None` if the function does.
        """
        subgraph, source = self.subgraph, step.subgraph
        assert source is not None and source.held is not None
        held = source.held
        if (recall := subgraph.sources.get(source)) is None:
            recall = Recall(held, subgraph.sender.number, len(subgraph.sources), source.sender.runner is None)
            subgraph.sources[source] = held.readers[subgraph] = recall
            subgraph.error = subgraph.error or source.error
        if step.use.streams or cell is AFTER:
            return True, recall.index, ()
        if not step.use.copy:
            self._borrow(held, recall, reader)
        if not (recall.paths and recall.paths[-1] == path):
            recall.paths.append(path)
        return True, recall.index, ((False, len(recall.paths) - 1),)

    def _borrow(self, held: HeldValue[Subgraph], recall: Recall, reader: MethodUse | None) -> None:
        """For a `copy=False` value, note whether the reader may need a copy, and whether it may mutate the object."""
        use = held.use
        may_be_near = reader is not None and reader.loop == use.loop
        if not may_be_near or (reader and (reader.spread or reader.keyed)) or use.spread or use.keyed:
            held.far[self.subgraph] = recall
        if reader is not None and may_be_near:
            recall.writes |= not reader.readonly
            # A second reader of a mutated object exposes it: only the function knows in which order this reader and the
            # finished ones are to have the object, so a retry could not repeat that.
            held.retry_info.exposed |= held.retry_info.mutated
