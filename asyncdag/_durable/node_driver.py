"""`NodeDriver`, which runs one node of a run as a direct call is run."""

from __future__ import annotations

from typing import Any, cast

from .._engine.deployments.attempt import Attempt
from .._engine.dynamic.executor import DynamicExecutor
from .._engine.execution import Execution
from .._engine.fixed.driver import FixedDriver
from .._engine.replicas import Pins
from .._engine.runner import Runner
from .._observe import timelines
from .._plan.shapes import MethodUse, shape_of_call
from .._runtime.records import MAX_SPANS


class NodeDriver(FixedDriver):
    """Drives an execution of one node.

    The execution is the graph's, so it has the graph's retries, and shows in its metrics and traces. The plan comes
    from the graph's cache of subgraphs, so the node shows in the graph's statistics and pictures.
    """

    __slots__ = ("_cached_plan",)

    def __init__(
        self,
        graph: DynamicExecutor,
        use: MethodUse,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        key: int | None,
        pins: Pins | None,
    ) -> None:
        """The arguments are not copied, so nothing may change them. A node on a pool takes its run's `pins`."""
        shape = shape_of_call(use, len(args), kwargs)
        cached = graph.shapes.get(shape) or graph.add_shape(shape, (use,))
        cached.used = True
        self._cached_plan = cached  # The plan's executor is closed once nothing refers to this.
        self.execution = Execution(graph)
        self.runner = Runner(cached.executor, () if use.target is None else (use.target,), 0, pins)
        self.args, self.variables = (), None
        self.feeds = cached.executor.pack((*args, *kwargs.values()) if kwargs else args)
        if use.keyed and self.runner.choice is not None:
            self.runner.choice.keys = {0: key}

    @property
    def has_returned(self) -> bool:
        """Whether the result, or the stream's latest item, is the value of a `Return` that the node has raised."""
        attempt = self.runner.attempt
        return attempt is not None and attempt.returned is not None and not self.execution.admitted

    def begin(self) -> bool:
        admitted = self.execution.begin(())
        graph = cast(DynamicExecutor, self.execution.executor)
        if graph.trace and len(graph.traced) < MAX_SPANS:
            graph.traced[self.execution.number] = timelines.Subgraph(self.runner.plan, [])
        return admitted

    def succeed(self, attempt: Attempt) -> Any:
        if self.runner.pins is not None:
            self.runner.release()
        return super().succeed(attempt)

    def end(self, error: BaseException | None = None) -> None:
        try:
            if self.runner.pins is not None:
                if error is not None:
                    self.runner.abandon()
                self.runner.release()
        finally:
            super().end(error)
