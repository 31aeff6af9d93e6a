"""Reporting what a method raised to the execution's caller: a failure, a `Return`, or a request to exit the actor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from .._errors import Error, Return
from .._interfaces import Backend, Gone
from .._parts import parts
from .._plan.plan import CALLER, Carries
from .._runtime.streams import Inbox
from .._wire.failures import Failure, Forwarded, unsendable
from .._wire.messages import Returned, Stopping
from .._wire.payloads import Payload
from .._wire.values import encode
from .bound_node import BoundNode


def report_error(
    node: BoundNode, attempt_id: int, error: BaseException, inboxes: Iterable[Inbox], has_readers: bool
) -> Payload:
    """Tell the caller about an exception and return `None`, or else return the exception as a stream's ending.

    The exception becomes an ending if the node's stream `has_readers`, and no other node waits for this one to succeed.

    `inboxes` are the streams that the method was reading. The exception may have come from one of them.
    """
    partition = node.partition
    if (returned := find_return(error)) is not None and partition.rank is not None:
        error = Error(
            f"{node.name} raised Return on rank {partition.rank.number}, but a mesh cannot. Return the value."
        )
    elif returned is not None:
        try:
            partition.link.send(Returned(partition.caller_port, attempt_id, encode(returned.value)))
            return None
        except BaseException as reason:
            error = unsendable(f"The value that {node.name} gave to Return", reason)
    node.counters.errors += 1
    if type(error) is Gone:
        partition.fail(attempt_id, Failure.died(node.plan.actor, error.reason))
    elif (exit := node.resources.actor.exit) is not None and parts[Backend].is_exit(error):
        if partition.rank is None:  # On a rank, the mesh learns of the exit in another way.
            partition.link.send(
                Stopping(partition.caller_port, partition.port, attempt_id, True, "exit_actor() was called")
            )
        exit()
    else:
        failure = _describe(node, error, inboxes)
        ordered = any(edge.carries is Carries.SIGNAL and edge.target != CALLER for edge in node.plan.outlets)
        if has_readers and not ordered:
            return failure.pack()  # The readers raise it, after the items that the stream has already sent.
        partition.fail(attempt_id, failure)
    return None


def _describe(node: BoundNode, error: BaseException, inboxes: Iterable[Inbox]) -> Failure:
    """Return an exception as a failure that names the node where the exception was first raised."""
    where = f"node {node.name}, on actor {node.plan.actor}"
    failure = error.failure if type(error) is Forwarded else Failure.raised(error, where)
    endings = [inbox.raised for inbox in inboxes if inbox.raised]
    if began := next((ending for raised, ending in endings if raised is error), None):
        return failure._replace(partition=began.partition, node=began.node, final=began.final)
    return failure if failure.partition else failure._replace(partition=node.partition.port, node=node.plan.id)


def find_return(error: BaseException) -> Return | None:
    """Return the `Return` that a method raised, either bare or in an exception group that holds only `Return`s."""
    if issubclass(type(error), BaseExceptionGroup):
        found = [find_return(inner) for inner in cast(BaseExceptionGroup[BaseException], error).exceptions]
        return found[0] if all(inner is not None for inner in found) else None
    return cast(Return, error) if issubclass(type(error), Return) else None
