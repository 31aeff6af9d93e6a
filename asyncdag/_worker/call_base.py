"""`CallBase`, the parts of a call that never await, from decoding its inputs to sending its outcome.

These parts are separate from `Call`, whose coroutine runs them in order, so that Cython can compile them.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import threading
import time
from asyncio import Task
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeAlias, cast

from .._parts import parts
from .._plan.plan import Carries
from .._runtime.context import CURRENT, Activity, Around, CallInfo, describe_call
from .._runtime.edges import Envelope, Inlet, Outlet
from .._runtime.propagation import Propagation
from .._runtime.records import Span
from .._runtime.steps import Parent
from .._runtime.streams import Inbox, Reader
from .._transport.link import UNREAD_SECONDS
from .._wire.contexts import ANCESTRY, ATTEMPT, TRACE, Ancestry, AttemptContext, Retrier, ScopeName
from .._wire.failures import Failure, unreadable
from .._wire.messages import SKIP
from .._wire.payloads import Payload
from .._wire.values import decode
from .backlog import Backlog
from .bound_node import BoundNode, arguments
from .error_reports import report_error
from .producer import Producer
from .result_cache import CacheEntry, fingerprint

Input: TypeAlias = tuple[Inlet, int, Payload | Inbox]
"""What arrived along one edge: the inlet, the cost that has yet to be acknowledged, and the payload or stream."""

_set_current = CURRENT.set  # Saves creating a bound method for each call.
_new_tuple = tuple.__new__  # Faster than a named tuple's own `__new__`, which is written in Python.
_parent_lock = threading.Lock()  # Stops two threads of one call from each making a `Parent`.
logger = logging.getLogger("asyncdag")


class CallBase(Activity):
    """The state and the synchronous methods of a call. `Call` is the only subclass."""

    __slots__ = (
        "_began",
        "_calls",
        "_entry",
        "_inboxes",
        "_inputs",
        "_parent",
        "_queued",
        "attempt_id",
        "backlog",
        "envelope",
        "node",
        "outlets",
        "packed_context",
        "producer",
        "started",
        "variables",
    )

    def __init__(
        self, node: BoundNode, calls: dict[int, Any], envelope: Envelope, inputs: Iterable[Input], cancelled: bool
    ) -> None:
        """Start the call's task. The call is registered in `calls`, under its attempt's id, until it is over.

        A call that is `cancelled` from the start does not run the method, but still sends `SKIP` along its edges.
        """
        self.node = node
        self.resources = resources = self.node.resources
        self.limiter = self.node.limiter
        self.backlog = self.node.partition.backlog
        """The partition's backlog, until the call has taken its attempt out of it."""
        self.envelope = envelope
        self.attempt_id, replicas, self.packed_context, self.variables = envelope
        self.cancelled = cancelled
        self.started = self.entitled = self.holds_slot = False
        self.task = None
        self.propagated = ()
        self.waits = 0
        self.waiting = ""
        self.producer: Producer | None = None
        self._parent: Parent | None = None
        self._inboxes: tuple[Inbox, ...] = ()
        self._entry: CacheEntry | None = None
        self._began = 0.0
        self._calls = calls
        self._inputs = iter(inputs)
        """The inputs that have yet to be consumed and acknowledged."""
        self.outlets = self.node.outlets[replicas]
        self._queued = perf_counter()
        calls[self.attempt_id] = self
        resources.active += 1
        main, loop = self.main(resources.persisted), resources.loop
        try:
            if loop.get_task_factory() is None:  # `create_task` takes about 50% longer.
                self.task = Task(main, loop=loop, name=self.node.name, context=resources.context.copy())
            else:
                self.task = loop.create_task(main, name=self.node.name, context=resources.context.copy())
        except Exception as error:  # The user's task factory raised.
            main.close()
            self.finish(None, error)

    def main(self, persisted: dict[ContextVar[Any], Any]) -> Coroutine[None, None, None]:
        """Return the task's coroutine. `persisted` has the loop's persisted variables as of the task's creation."""
        raise NotImplementedError

    def observe(self, around: Around) -> Coroutine[None, None, Any]:
        """Return a coroutine that runs the method inside an observer's context manager."""
        raise NotImplementedError

    # What the method's own code can ask about the call

    def context(self) -> AttemptContext:
        if (packed := self.packed_context) is None:
            return AttemptContext.implied(self.attempt_id)
        return _new_tuple(AttemptContext, packed)

    def ancestry(self) -> Ancestry:
        """Return the execution's identity, and its retriers. If the execution has retries itself, it is the last."""
        partition, context = self.node.partition, self.context()
        ancestry = (
            Ancestry.unpack(context.ancestry)
            if context.ancestry
            else Ancestry(f"{partition.owner}-{context.execution}")
        )
        if not partition.may_be_retried:
            return ancestry
        own = Retrier(partition.owner, context.ledger, context.attempt, bytes(partition.via))
        identity, retriers, batch_items, run, key_holders = ancestry
        return Ancestry(identity, (*retriers, own), batch_items, run, key_holders)

    def step(self) -> str:
        """Return the call's step id, which is the same in every attempt."""
        return f"{self.ancestry().identity}.{self.context().step_of(self.node.plan.id)}"

    def as_parent(self) -> Parent:
        if self._parent is None:
            # All the ranks of a mesh share one step id, but the work that each starts needs ids of its own.
            rank = self.node.partition.rank
            step = self.step()
            parent = Parent(self.ancestry(), f"{step}@{rank.number}" if rank else step)
            with _parent_lock:
                self._parent = self._parent or parent
        return self._parent

    def may_be_repeated(self) -> bool:
        if self.node.partition.may_be_retried:
            return True
        ancestry = None if self.packed_context is None else self.packed_context[ANCESTRY]
        return ancestry is not None and Ancestry.has_retriers(ancestry)

    def is_repeat(self) -> bool:
        if (packed := self.packed_context) is None:
            return False
        if packed[ATTEMPT]:
            return True
        ancestry = packed[ANCESTRY]
        return ancestry is not None and Ancestry.has_retriers(ancestry) and Ancestry.unpack(ancestry).is_repeat

    def info(self) -> CallInfo:
        context, resources = self.context(), self.resources
        execution = f"{self.node.partition.owner}-{context.execution}"
        return describe_call(resources.actor, resources.group, self.node.name, execution, context.attempt, self.step())

    def scope(self) -> ScopeName:
        scope = self.context().scope_name(self.node.partition.owner)
        return scope if scope.via else ScopeName(scope.owner, scope.number, self.node.partition.via, scope.outer)

    def lasting_scope(self) -> ScopeName | None:
        scope, partition = self.scope(), self.node.partition
        ends_with_call = partition.has_single_node and (scope.owner, scope.number) == (
            partition.owner,
            self.context().execution,
        )
        return scope.outer or (None if ends_with_call else scope)

    # Running

    def cancel(self) -> None:
        """Cancel the call. If it has not started, it will skip the method when it does."""
        if not self.cancelled:
            self.cancelled = True
            # Do not cancel a task that has not started, as it would never run its clean-up. Do not interrupt a producer
            # that is already closing its generator either.
            if self.started and self.task is not None and not (self.producer and self.producer.closing):
                self.task.cancel()

    def detach(self) -> None:
        """Make a cancelled call end unnoticed. Its attempt has moved away, and may move back before the call ends."""
        self.outlets, self.backlog, self._calls = [], None, {self.attempt_id: None}

    def try_to_leave_backlog(self) -> bool:
        """Make sure that the attempt stays on this replica. Return `False` if it is on offer, and so may yet move."""
        if self.backlog is not None:
            if not self.backlog.try_to_take(self.attempt_id):
                return False
            self.backlog = None
        return True

    def finish_if_never_started(self) -> None:
        """Finish an unstarted call if user code has cancelled its task, in which case `main` will never run."""
        if self.task is not None and self.task.done():
            self.finish(None, asyncio.CancelledError())

    def start(self) -> None:
        self.started = True
        _set_current(self)

    def try_to_take_slot(self) -> bool:
        """Take a slot without waiting, if one is free and every outgoing edge has credit. Return whether it did."""
        for outlet in self.outlets:
            if outlet.full:
                return False
        self.entitled = self.holds_slot = self.limiter.try_acquire()
        return self.holds_slot

    def run(self, persisted: dict[ContextVar[Any], Any]) -> Any:
        """Call the method. Return its result, or a coroutine that returns the result."""
        around = self._begin(persisted)
        return self.invoke() if around is None else self.observe(around)

    def pack(self, result: Any) -> list[Payload]:
        """Encode a result as one payload for each outgoing edge, and cache the payloads if the graph has retries."""
        node = self.node
        outputs = node.pack(result) if node.batcher is None or node.streams else list(result)
        if self._entry is not None and self._has_whole_outputs():
            self._entry.keep(outputs)
        return outputs

    def _has_whole_outputs(self) -> bool:
        """Return whether the outputs may be cached. A stream may not, nor a cancelled method's partial result."""
        return not (self.node.streams or (self.cancelled and self.node.interruptible))

    def cancel_earlier_call(self, context: AttemptContext) -> asyncio.Task[None] | None:
        """Look up the node's cache entry. If an earlier attempt's call is running, cancel it and return its task.

        If a later attempt has already reached the node, raise `CancelledError` to cancel this call instead.
        """
        cache = self.node.cache
        assert cache is not None
        entry = self._entry = cache.entry(
            self.node.partition.link.peer, context.subgraph, self.node.plan.id, context.attempt
        )
        if context.attempt < entry.attempt:
            # This call is out of date. It came over a link whose loss this loop has yet to notice.
            self.cancelled = True
            raise asyncio.CancelledError
        if entry.running is None:
            return None
        entry.running.cancel()
        return entry.running.task

    def reuse_or_reserve(self, context: AttemptContext) -> list[Payload] | None:
        """Return an earlier attempt's cached outputs, or else reserve the entry for this call and return `None`."""
        assert self._entry is not None
        if not self.node.has_node_inputs:
            return self._entry.reuse_or_reserve(self, context.generation)
        inputs, forked = list(self._inputs), self.node.partition.forked
        self._inputs = iter(inputs)
        fingerprints = [fingerprint(payload, inlet.edge.id in forked) for inlet, _, payload in inputs]
        return self._entry.reuse_or_reserve(self, context.generation, fingerprints)

    def _begin(self, persisted: dict[ContextVar[Any], Any]) -> Around | None:
        """Prepare to run the method: check for cancellation, and set the context variables.

        Return the observer's wrapper for the method, or `None` if there is no observer.
        """
        node, around = self.node, None
        now = perf_counter()
        if now - node.poller.read_at > UNREAD_SECONDS:
            node.partition.link.catch_up()
            if self.cancelled:
                raise asyncio.CancelledError
        if persisted is not self.resources.persisted:
            for variable, value in self.resources.persisted.items():
                variable.set(value)
        if self.variables is not None and not node.is_internal:
            try:
                self.propagated, around = decode(self.variables)
            except Exception as error:
                raise unreadable(f"A variable propagated to {node.name}", error) from error
            parts[Propagation].apply(self.propagated)
        if not node.quick and node.writer.dirty:
            node.writer.flush()  # Do not make finished results wait behind a call that may be slow.
        self._began = now
        return around

    def _take_stream(self, inbox: Inbox) -> Reader:
        inbox.take_up(reading=True)
        self._inboxes += (inbox,)
        return Reader(inbox)

    def invoke(self) -> Any:
        """Acknowledge and decode the inputs, and call the method. Return its result, or a coroutine that returns it.

        For a batch method, the coroutine returns outputs that are already packed. For a streaming method, the coroutine
        sends the items itself.
        """
        node = self.node
        values: list[Any] = []
        for inlet, cost, payload in self._inputs:
            inlet.take(cost)
            if type(payload) is Inbox:
                values.append(self._take_stream(payload))
            elif inlet.brings_data:
                try:
                    values.append(node.decode(payload))
                except Exception as error:
                    raise unreadable(f"An argument of {node.name}", error) from error
            elif inlet.edge.has_gaps:
                values.append(payload)
        if node.batcher is not None:
            if node.streams:
                return self._produce(
                    node.batcher.stream(self, arguments(node.plan, values), node.pack_item, self._queued)
                )
            return node.batcher.submit(self, arguments(node.plan, values), node.pack, self._queued)
        if node.has_templates:
            args, kwargs = arguments(node.plan, values)
            result = getattr(node.actor.instance, node.method)(*args, **kwargs)
        else:
            result = getattr(node.actor.instance, node.method)(*values)
        return self._produce(result) if node.streams else result

    def _produce(self, generator: AsyncGenerator[Any, None]) -> Coroutine[None, None, None]:
        """Open a stream along each edge that carries one, and return the coroutine that sends the items."""
        self.producer = Producer(self, self.attempt_id, generator, self.node.name)
        for outlet in self.outlets:
            if outlet.edge.carries is Carries.STREAM:
                outlet.put(self.envelope, None)
                self.producer.add_reader(outlet)
        return self.producer.run(self.node.pack_item if self.node.batcher is None else list)

    # Ending

    def finish(self, outputs: list[Payload] | None, error: BaseException | None) -> None:
        """End the call: send its outcome, release its slot, and acknowledge any inputs that it did not consume.

        Even if something raises in here, the caller learns the attempt's fate and the slot is released.
        """
        if self.backlog is not None and self._put_off_finishing(outputs, error):
            return
        node, resources = self.node, self.resources
        resources.active -= 1
        # Send first, so that the tidying up overlaps with the reader's work.
        try:
            try:
                ended = perf_counter()
                if not node.partition.dropped:
                    self._send(None if self.cancelled else outputs, error)
                    try:
                        node.writer.settle(not resources.active)
                    except Exception:  # The messages are safely queued, and the writer will try again.
                        logger.exception("Messages could not be written.")
            finally:
                del self._calls[self.attempt_id]
                self.task = None
                if node.streams:
                    self.producer = None
                if self._entry is not None:
                    self._entry.release(self)
                    self._entry = None
                if resources.stopping and not resources.active:
                    resources.idle.set()
                self.give_up_slot()
            for inlet, cost, payload in self._inputs:
                inlet.take(cost)
                if type(payload) is Inbox:
                    self._take_stream(payload)
            if node.reads_streams:
                for inbox in self._inboxes:
                    inbox.leave(cut=True)
                    inbox.raised = None
            if self._began:
                self._record(ended, outputs)
        except BaseException as reason:
            logger.exception("A call of %s could not be finished.", node.name)
            node.partition.abort(reason)
            self.give_up_slot()

    def _put_off_finishing(self, outputs: list[Payload] | None, error: BaseException | None) -> bool:
        """If the call's attempt is on offer, arrange to finish at the caller's answer, and return `True`."""
        try:
            if self.try_to_leave_backlog():
                return False
            self.give_up_slot()
            cast(Backlog, self.backlog).when_answered(self, functools.partial(self.finish, outputs, error))
        except BaseException as reason:
            self.node.partition.abort(reason)
            return False
        return True

    def _send(self, outputs: list[Payload] | None, error: BaseException | None) -> None:
        """Send one message along each edge: a value, or else `SKIP`. A failure is reported before its skips."""
        outlets, sent = self.outlets, 0
        if error is not None or self.node.streams:
            outlets, outputs = self._wind_up(outputs, error)
        for outlet in outlets:
            if outputs is not None:
                try:
                    outlet.put(self.envelope, outputs[sent])
                    sent += 1
                    continue
                except Exception as reason:  # For example, there is no memory for the copy.
                    outputs, where = None, f"asyncdag, sending on from {self.node.name}"
                    self.node.partition.fail(self.attempt_id, Failure.raised(reason, where))
            outlet.put(self.envelope, SKIP)

    def _wind_up(
        self, outputs: list[Payload] | None, error: BaseException | None
    ) -> tuple[list[Outlet], list[Payload] | None]:
        """Report any error, and end any stream. Return the outlets that still need a message, and their outputs."""
        ending = None
        if error is not None and not self.cancelled:
            has_readers = bool(self.producer and self.producer.readers)
            ending = report_error(self.node, self.attempt_id, error, self._inboxes, has_readers)
        if self.producer is None:
            return self.outlets, outputs
        skipped = outputs is None and ending is None
        self.producer.end(SKIP if skipped else ending)
        signals = [outlet for outlet in self.outlets if outlet not in self.producer.opened]
        return signals, None if skipped else [None] * len(signals)

    def _record(self, ended: float, outputs: list[Payload] | None) -> None:
        """Add the call's timings to its node's counters, and to the attempt's trace if there is one."""
        node, began = self.node, self._began
        running = ended - began
        node.quick = running < node.quick_seconds
        node.counters.count(began - self._queued, running)
        if self.packed_context is not None and self.packed_context[TRACE] and not node.is_internal:
            context = self.context()
            start = time.time() - (perf_counter() - began)
            times = start - (began - self._queued), start, start + running
            succeeded = outputs is not None and not self.cancelled
            span = Span(context.execution, context.attempt, context.subgraph, node.plan.id, *times, succeeded)
            node.partition.record.add_span(context.trace, span)
