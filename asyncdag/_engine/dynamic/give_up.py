"""`give_up`, which makes a subgraph's failure final, and `mark_handled`, which notes that a wait has met the failure.

See `failures.py` for what becomes of a failure that is never handled.
"""

from __future__ import annotations

from ..._wire.failures import Failure
from .failures import MakeError, TrackedFailure
from .states import DONE, RECOVERING
from .subgraph import Subgraph


def give_up(subgraph: Subgraph, failure: Failure, error: MakeError | None = None) -> None:
    """Fail a subgraph for good, with a failure that began in that subgraph rather than in one of its sources.

    A failure that arose in the caller, and not in an attempt, comes with an `error`. That makes a new exception each
    time, because a stored exception would form a reference cycle with the subgraph, through its traceback.
    """
    failures = subgraph.scheduler.failure_state.failures
    execution, spec = subgraph.scheduler.execution, subgraph.sender.spec
    tracked = subgraph.error = failures.add(failure, error)
    tracked.stream_errors = [
        recall.held.handled_errors for recall in subgraph.sources.values() if recall.held.use.streams
    ]
    if subgraph.handled:
        # It was marked before it had failed. Mark it again, so that the streams that it reads learn of the error.
        subgraph.handled = False
        mark_handled(subgraph)
    else:
        failures.unhandled[subgraph] = tracked
    if (block := spec.bind_context.scope if spec else None) is not None:
        execution.executor.scopes.break_barriers(block.number)
    elif execution.has_own_scope:
        execution.executor.scopes.break_barriers(execution.scope)
    if error is None and failure.exception is not None:
        # A node has raised, and its exception may reveal the node's inputs to the function.
        for recall in subgraph.sources.values():
            recall.held.retry_info.exposed |= recall.brings_data
    subgraph.fail(tracked, let_siblings_finish=error is None and subgraph.state is RECOVERING)


def mark_handled(last: Subgraph) -> None:
    """Note that a wait which depended on `last` has raised or been cancelled.

    That handles any failure of `last`, and of the subgraphs that it depends on, including failures that are yet to
    happen.
    """
    subgraphs, unhandled = [last], last.scheduler.failure_state.failures.unhandled
    while subgraphs:
        if not (subgraph := subgraphs.pop()).handled and subgraph.state is not DONE:
            subgraph.handled = True
            unhandled.pop(subgraph, None)
            subgraphs += (*subgraph.sources, *(subgraph.keys.subgraphs() if subgraph.keys else ()))
            if type(subgraph.error) is TrackedFailure:
                for stream_errors in subgraph.error.stream_errors:
                    stream_errors.add(subgraph.error.failure.summary)
