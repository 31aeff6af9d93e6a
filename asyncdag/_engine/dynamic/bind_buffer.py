"""`BindBuffer`, which collects the steps that a function binds between two awaits, and cuts them into subgraphs.

A step joins the subgraph of its readers if the function has dropped its node, and all those readers are in one
subgraph. Any other step becomes the last step of a new subgraph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .held_value import HeldValue
from .retries import RetryHandler
from .scheduler import Scheduler
from .step import Ref, Step
from .subgraph import Subgraph
from .subgraph_builder import SubgraphBuilder

_RETRY_HANDLER = RetryHandler()


class BindBuffer:
    """The steps and fetches of one run of a function that have not been cut into subgraphs yet."""

    __slots__ = ("_scheduler", "_spare_number", "fetches", "steps")

    def __init__(self, scheduler: Scheduler, first_number: int) -> None:
        """`first_number` is the number to give the first subgraph, or 0 to allocate a new one.

        A subgraph that has its execution's own number can leave the attempt's context out of its messages, as a fixed
        graph does.
        """
        self._scheduler = scheduler
        self._spare_number = first_number
        self.steps: list[Step] = []
        """In the order in which they were bound."""
        self.fetches: list[SubgraphBuilder] = []
        """The builders of the subgraphs that `fetch` has returned since the last cut."""

    def _new_subgraph(self) -> Subgraph:
        number, self._spare_number = self._spare_number or self._scheduler.executor.scopes.new_number(), 0
        return Subgraph(self._scheduler, _RETRY_HANDLER, number)

    def fetch(self, refs: Sequence[Ref]) -> Subgraph:
        """Return a new subgraph that will bring the values of `refs` to the function. The next cut completes it."""
        builder = SubgraphBuilder(self._new_subgraph(), refs)
        builder.note_reads(refs, self._scheduler.executor.caches_outputs)
        self.fetches.append(builder)
        return builder.subgraph

    def cut(self) -> None:
        """Group the buffered steps into subgraphs, put those in the scheduler's queue, and empty the buffer."""
        scheduler = self._scheduler
        steps, builders, retries, joined = self.steps, self.fetches[::-1], scheduler.executor.caches_outputs, False
        self.steps, self.fetches = [], []
        # Go backwards, so that all the readers of a step have been placed before the step itself.
        for step in reversed(steps):
            builder, step.reader = step.reader, False
            if type(builder) is not SubgraphBuilder or step.usable or not builder.can_add(step, retries):
                if builder is False and step.use.streams and not (step.usable or step.use.eager):
                    scheduler.live_nodes -= 1  # A stream that was dropped unread never runs, like a generator.
                    continue
                builders.append(builder := self._builder_for(step, is_read=builder is not False))
            else:
                step.subgraph, step.index = builder.subgraph, len(builder.steps)
                joined |= step.index > 0
                builder.steps.append(step)
            if step.inputs:
                builder.note_reads(step.inputs, retries)
        # Once the function has returned, any failure fails the whole execution, so splitting would gain nothing.
        if joined and not scheduler.returned:
            self._split_false_dependencies(builders, steps)
        self._build_and_enqueue(builders)

    def _builder_for(self, step: Step, is_read: bool) -> SubgraphBuilder:
        """Start a new subgraph whose last step is `step`. Its value is held if it has readers, or may get some."""
        step.subgraph, step.index = (subgraph := self._new_subgraph()), 0
        if is_read or step.usable:
            subgraph.held = HeldValue(step.use)
            # Read the flag only after `held` is set: another thread may be running the node's finaliser.
            subgraph.held.usable = step.usable
        builder = SubgraphBuilder(subgraph, step.awaited)
        builder.steps.append(step)
        step.awaited = ()
        return builder

    def _split_false_dependencies(self, builders: list[SubgraphBuilder], steps: Sequence[Step]) -> None:
        """Split each builder that has a false dependency into one subgraph for each step.

        Otherwise a step would fail together with an earlier node that it does not need. `builders` is changed in place,
        and stays in reverse order of binding.
        """
        if to_split := [builder for builder in builders if len(builder.steps) > 1 and builder.has_false_dependency()]:
            for builder in to_split:
                builders += [self._builder_for(step, is_read=True) for step in builder.steps[1:]]
                del builder.steps[1:]
            order = {step: position for position, step in enumerate(steps)}
            builders.sort(key=lambda builder: order[builder.steps[0]] if builder.steps else len(steps), reverse=True)

    def split_failed(self, builder: SubgraphBuilder) -> None:
        """Give a subgraph of its own to each inner step of a subgraph that failed before any of its nodes ran.

        The steps that do not depend on the failure then still run, as they would have if they had never been grouped.
        """
        builders = []
        for step, (inputs, constants) in list(zip(builder.steps, builder.bound, strict=True))[1:]:
            step.inputs, step.constants = inputs, constants
            builders.append(self._builder_for(step, is_read=True))
            # If this step fails too, the failure of the original subgraph already accounts for that.
            cast(Subgraph, step.subgraph).handled = True
        builder.subgraph.size = 1
        self._build_and_enqueue(builders)

    def _build_and_enqueue(self, builders: list[SubgraphBuilder]) -> None:
        """Complete the builders' subgraphs, and queue them in the order of binding. `builders` is in reverse order."""
        subgraphs, nothing_held, queue = [], True, self._scheduler.queue
        for builder in reversed(builders):
            builder.build()
            subgraphs.append(subgraph := builder.subgraph)
            if subgraph.sources or subgraph.held is not None:
                nothing_held = False
        if nothing_held:
            # These subgraphs are independent of held values, so they can jump the queue. They are then sent first, and
            # the clean-up of earlier subgraphs neither delays them nor adds to their write.
            queue.extendleft(reversed(subgraphs))
            return
        queue += subgraphs
        for held in {
            one.held: None for subgraph in subgraphs for one in subgraph.sources.values() if one.held.use.streams
        }:
            # Announce a stream's new readers together. Its readers are fixed at its first item, so announcing them one
            # by one could shut out all but the first.
            held.announce_readers()

    def clear(self) -> None:
        self.steps, self.fetches = [], []
