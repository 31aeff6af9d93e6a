"""One run of one node, from its inputs to the one outcome that it sends."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from asyncio import Task
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine, Hashable, Iterable
from contextvars import ContextVar
from time import perf_counter
from types import CoroutineType
from typing import Any, TypeAlias, cast

from .._codec.failures import Failure, Forwarded, unreadable, unsendable
from .._codec.payloads import Payload
from .._codec.values import decode, encode
from .._errors import Error, Return
from .._graph.plans import CALLER, Carries
from .._interfaces import Backend, Gone
from .._parts import parts
from .._protocol.messages import SKIP, Returned, Stopping
from .._transport.links import UNREAD_SECONDS
from .caching import CacheEntry, ResultCache
from .context import CURRENT, Activity, Around, CallInfo, ExecutionContext, ScopeName, is_destruction
from .edges import Heading, Inlet, Outlet
from .forks import exit_child
from .histograms import BOUNDS
from .nodes import BoundNode, arguments
from .producers import Producer
from .propagation import Propagation
from .records import Span
from .streams import Inbox, Reader

Input: TypeAlias = tuple[Inlet, int, Payload | Inbox]
"""What an edge brought, with the cost that is still to be acknowledged."""

_set_current = CURRENT.set  # or each call would make a bound method
logger = logging.getLogger("asyncdag")


class Call(Activity):
    started = False
    producer: Producer | None = None
    ordinals: Counter[Hashable] | None = None
    """How many calls it has made to each method of each remote object."""
    _inboxes: tuple[Inbox, ...] = ()
    _entry: CacheEntry | None = None
    _began = 0.0

    def __init__(
        self, node: BoundNode, calls: dict[int, Call], heading: Heading, inputs: Iterable[Input], cancelled: bool
    ) -> None:
        """It is in `calls` until it is over."""
        self.node = node
        self.resources = resources = node.resources
        self.limiter = node.limiter
        self.heading = heading
        self.cancelled = cancelled
        self.task = None
        self._calls = calls
        self._inputs = iter(inputs)
        """Those that it has yet to take up."""
        self._outlets = node.outlets[heading[1]]
        self._queued = perf_counter()
        calls[heading[0]] = self
        resources.active += 1
        main, loop = self._main(resources.persisted), resources.loop
        try:
            if loop.get_task_factory() is None:  # `create_task` takes half as long again
                self.task = Task(main, loop=loop, name=node.name, context=resources.context.copy())
            else:
                self.task = loop.create_task(main, name=node.name, context=resources.context.copy())
        except Exception as error:  # from the user's task factory
            main.close()
            self._finish(None, error)

    # As its code sees it

    def execution(self) -> ExecutionContext:
        site = self.node.site
        number, _, context, _ = self.heading
        if context is None:
            ledger = -number if site.may_be_retried else 0
            return ExecutionContext(number, 0, ScopeName(site.owner, number), ledger, number, 0)
        return ExecutionContext.unpack(context)

    def info(self) -> CallInfo:
        execution, resources = self.execution(), self.resources
        name = f"{self.node.site.owner}-{execution.number}"
        return CallInfo(resources.actor.handle(), resources.group, self.node.name, name, execution.attempt)

    def scope(self) -> ScopeName:
        scope = self.execution().scope
        return scope if scope.via else ScopeName(scope.owner, scope.number, self.node.site.via, scope.outer)

    def lasting_scope(self) -> ScopeName | None:
        scope, site = self.scope(), self.node.site
        ends_with_it = site.has_only_node and scope[:2] == (site.owner, self.execution().number)
        return scope.outer or (None if ends_with_it else scope)

    # Running

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            # A task that is cancelled before its first step would never run its clean-up.
            # A producer that is already closing is left to finish its own.
            if self.started and self.task is not None and not (self.producer and self.producer.closing):
                self.task.cancel()

    def finish_if_stillborn(self) -> None:
        """End it if the user's code has cancelled its task before its first step, so that `_main` never ran."""
        if self.task is not None and self.task.done():
            self._finish(None, asyncio.CancelledError())

    async def _main(self, persisted: dict[ContextVar[Any], Any]) -> None:
        """`persisted` is what its context was copied with."""
        node = self.node
        outputs: list[Payload] | None = None
        try:
            if self.task is None:  # an eager task factory has started it in the middle of a delivery
                await asyncio.sleep(0)
            if not self.cancelled:
                self.started = True
                _set_current(self)
                if node.cache is not None:
                    while (older := self._older_call(node.cache)) is not None:
                        await self.aside(asyncio.wait([older]), "its earlier attempt to end")
                    outputs = self._claim()
                if outputs is None:
                    for outlet in self._outlets:
                        if outlet.room <= 0:
                            break
                    else:
                        self.entitled = self.held = self.limiter.try_acquire()
                    if not self.held:
                        await self._wait_for_slot()
                    around = self._begin(persisted)
                    result: Any = self._invoke() if around is None else self._observe(around)
                    if type(result) is CoroutineType or node.awaits(result):
                        result = await result
                    outputs = node.pack(result) if node.batcher is None or node.streams else list(result)
                    del result  # so that memory which only the result refers to can be passed on
                    if node.cache is not None and self._entry is not None and self._has_whole_outputs():
                        self._entry.keep(outputs)
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            if os.getpid() != self.resources.pid:
                exit_child(error)
            self._finish(None, error)
        else:
            self._finish(outputs, None)

    def _has_whole_outputs(self) -> bool:
        """A method that has been cancelled may have returned what it had so far."""
        return not (self.node.streams or (self.cancelled and self.node.interruptible))

    def _older_call(self, cache: ResultCache) -> asyncio.Task[None] | None:
        """Cancel the call of an earlier attempt, if that is still running, and return its task."""
        attempt_id, _, context, _ = self.heading
        piece, attempt = (attempt_id, 0) if context is None else (context[-2], context[1])
        entry = self._entry = cache.entry(self.node.site.link.peer, piece, self.node.plan.id, attempt)
        if attempt < entry.attempt:  # a straggler, from a link whose loss this loop has yet to see
            self.cancelled = True
            raise asyncio.CancelledError
        if entry.running is None:
            return None
        entry.running.cancel()
        return entry.running.task

    def _claim(self) -> list[Payload] | None:
        """Return the outputs of an earlier attempt, or else become the call that makes them."""
        assert self._entry is not None
        attempt_id, _, context, _ = self.heading
        return self._entry.claim(self, attempt_id if context is None else context[3])

    async def _wait_for_slot(self) -> None:
        self.waiting = "a slot" if self.node.batcher is None else "its batch"
        await self.limiter.acquire()
        self.entitled = self.held = True
        self.waiting = ""
        await self.wait_for_room()

    async def wait_for_room(self) -> None:
        attempt_id = self.heading[0]
        while slow := next((outlet for outlet in self._outlets if outlet.holds_back(attempt_id)), None):
            await self.aside(slow.wait(attempt_id), "a reader to take its earlier results")

    def _begin(self, persisted: dict[ContextVar[Any], Any]) -> Around | None:
        """Do what comes just before the method. Return what an observer wants that to run in."""
        node, around = self.node, None
        now = perf_counter()
        if now - node.poller.read_at > UNREAD_SECONDS:
            node.site.link.catch_up()
            if self.cancelled:
                raise asyncio.CancelledError
        if persisted is not self.resources.persisted:
            for variable, value in self.resources.persisted.items():
                variable.set(value)
        if self.heading[3] is not None and not node.is_internal:
            try:
                self.propagated, around = decode(self.heading[3])
            except Exception as error:
                raise unreadable(f"A variable propagated to {node.name}", error) from error
            parts[Propagation].apply(self.propagated)
        if not node.quick and node.writer.dirty:
            node.writer.flush()  # finished results must not wait behind this call
        self._began = now
        return around

    def _take_stream(self, inbox: Inbox) -> Reader:
        inbox.take_up(reading=True)
        self._inboxes += (inbox,)
        return Reader(inbox)

    def _invoke(self) -> Any:
        """Take up the inputs, and return the result or a coroutine that gives it. For a batch, that is the outputs."""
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
        if not hasattr(generator, "aclose"):
            raise TypeError(f"{self.node.name} is a stream, but its decorator gave a {type(generator).__name__}.")
        self.producer = Producer(self, self.heading[0], generator)
        for outlet in self._outlets:
            if outlet.edge.carries is Carries.STREAM:
                outlet.put(self.heading, None)
                self.producer.add_reader(outlet)
        return self.producer.run(self.node.pack_item if self.node.batcher is None else list)

    async def _observe(self, around: Around) -> Any:
        with around(self.info()):
            result = self._invoke()
            return await result if type(result) is CoroutineType or self.node.awaits(result) else result

    # Ending

    def _finish(self, outputs: list[Payload] | None, error: BaseException | None) -> None:
        """End the call. Whatever raises in here, the caller hears of the attempt and the slot is given back."""
        node, resources = self.node, self.resources
        resources.active -= 1
        # Send first, and tidy up while the reader is at work.
        try:
            try:
                ended = perf_counter()
                if not node.site.dropped:
                    self._send(None if self.cancelled else outputs, error)
                    try:
                        node.writer.settle(not resources.active)
                    except Exception:  # the messages are queued whole, and the writer will try again
                        logger.exception("Messages could not be written.")
            finally:
                del self._calls[self.heading[0]]
                self.task = None
                if node.streams:
                    self.producer = None
                if node.cache is not None and self._entry is not None:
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
            node.site.abort(reason)
            self.give_up_slot()

    def _send(self, outputs: list[Payload] | None, error: BaseException | None) -> None:
        """Send each edge its one message: a value, or else a skip after the news of its cause."""
        outlets, sent = self._outlets, 0
        if error is not None or self.node.streams:
            outlets, outputs = self._wind_up(outputs, error)
        for outlet in outlets:
            if outputs is not None:
                try:
                    outlet.put(self.heading, outputs[sent])
                    sent += 1
                    continue
                except Exception as reason:  # such as no memory for the copy
                    outputs, where = None, f"asyncdag, sending on from {self.node.name}"
                    self.node.site.fail(self.heading[0], Failure.raised(reason, where))
            outlet.put(self.heading, SKIP)

    def _wind_up(
        self, outputs: list[Payload] | None, error: BaseException | None
    ) -> tuple[list[Outlet], list[Payload] | None]:
        """Report an error, and end a stream. Return the edges that still need a message, and their outputs."""
        ending = None if error is None or self.cancelled else self._report(error)
        if self.producer is None:
            return self._outlets, outputs
        skipped = outputs is None and ending is None
        self.producer.end(SKIP if skipped else ending)
        signals = [outlet for outlet in self._outlets if outlet not in self.producer.opened]
        return signals, None if skipped else [None] * len(signals)

    def _report(self, error: BaseException) -> Payload:
        """Tell the caller of an exception. Or return it, as the ending for the readers of this call's stream."""
        node, site, attempt_id = self.node, self.node.site, self.heading[0]
        if (returned := _find_return(error)) is not None and site.rank is not None:
            error = Error(f"{node.name} raised Return on rank {site.rank.number}, but a mesh cannot. Return the value.")
        elif returned is not None:
            try:
                site.link.send(Returned(site.caller_port, attempt_id, encode(returned.value)))
                return None
            except BaseException as reason:
                error = unsendable(f"The value that {node.name} gave to Return", reason)
        node.tally.errors += 1
        if type(error) is Gone:
            site.fail(attempt_id, Failure.died(node.plan.actor, error.reason))
        elif (exit := self.resources.actor.exit) is not None and parts[Backend].is_exit(error):
            if site.rank is None:  # a rank's mesh is told in another way
                site.link.send(Stopping(site.caller_port, site.port, attempt_id, True, "exit_actor() was called"))
            exit()
        else:
            where = f"node {node.name}, on actor {node.plan.actor}"
            began = [inbox.raised[1] for inbox in self._inboxes if inbox.raised and inbox.raised[0] is error]
            failure = error.failure if type(error) is Forwarded else Failure.raised(error, where)
            failure = failure._replace(site=failure.site or (began[0] if began else site.port))
            ordered = any(edge.carries is Carries.SIGNAL and edge.target != CALLER for edge in node.plan.outlets)
            if self.producer and self.producer.readers and not ordered:
                return failure.pack()  # its readers raise it, after the items that it gave
            site.fail(attempt_id, failure)
        return None

    def _record(self, ended: float, outputs: list[Payload] | None) -> None:
        node, began, context = self.node, self._began, self.heading[2]
        running = ended - began
        node.quick = running < node.quick_seconds
        tally = node.tally
        tally.calls += 1
        tally.queued += began - self._queued
        tally.running += running
        tally.buckets[bisect_left(BOUNDS, running)] += 1
        if context is not None and context[-1] and not node.is_internal:
            number, attempt, _, _, piece, trace = self.execution()
            start = time.time() - (perf_counter() - began)
            times = start - (began - self._queued), start, start + running
            succeeded = outputs is not None and not self.cancelled
            node.site.record.add_span(trace, Span(number, attempt, piece, node.plan.id, *times, succeeded))


def _find_return(error: BaseException) -> Return | None:
    """Return the `Return` that a method raised, by itself or as all that its task group raised."""
    if issubclass(type(error), BaseExceptionGroup):
        found = [_find_return(inner) for inner in cast(BaseExceptionGroup[BaseException], error).exceptions]
        return found[0] if all(inner is not None for inner in found) else None
    return cast(Return, error) if issubclass(type(error), Return) else None
