"""`name_by_work`, which makes the id of an execution inside a durable run depend on what that execution does.

A count alone would not do. Calls that race may start in another order after a crash, and would take each other's ids.
"""

from __future__ import annotations

from collections.abc import Callable

from .._plan.digests import digest_work
from .deployments.endpoint import Targets
from .execution import Execution, current_parent


def name_by_work(execution: Execution, targets: Targets, arguments: Callable[[], object]) -> None:
    """If an execution that has just begun is nested in a durable run, derive its id from its targets and arguments."""
    inherited = execution.inherited
    if inherited and inherited.ancestry and (parent := current_parent()) and parent.names_by_work:
        work = digest_work([str(target.identity) for target in targets], arguments())
        identity = parent.name_child(f"{execution.executor.target_name}/{work}")
        execution.inherited = inherited._replace(ancestry=inherited.ancestry._replace(identity=identity))
