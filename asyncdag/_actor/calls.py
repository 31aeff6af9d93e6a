"""One run of one node, from its inputs to what it sends on."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from time import perf_counter, time
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from .._codec.failures import pack_failure, unreadable, unsendable
from .._codec.payloads import Parcel
from .._codec.values import decode, encode, restore
from .._errors import Return
from .._graph.plans import CALLER, Carries
from .._graph.templates import fill
from .._interfaces import Gone, Payload, current_backend
from .._protocol.messages import FAULTED, PUT, RAISED, RETURNED, SKIP, STOPPED
from .._transport.hubs import BATCH_SECONDS
from .context import CURRENT, Activity, CallInfo, Details, Request, ScopeName, apply_request, is_destruction
from .edges import full_outlet, pack
from .records import Span
from .streams import Inbox, Producer, Reader

if TYPE_CHECKING:
    from .runners import Stage


class Call(Activity):
    __slots__ = (
        "_began",
        "_layer",
        "_queued",
        "details",
        "inboxes",
        "inputs",
        "ordinals",
        "producer",
        "run",
        "stage",
        "started",
        "task",
        "wire_details",
    )

    def __init__(self, stage: Stage, run: int, wire_details: Payload, inputs: list[Payload], skipped: bool) -> None:
        self.stage = stage
        self.host = host = stage.host
        self.run = run
        self.wire_details = wire_details
        self.inputs = inputs
        self.cancelled = skipped
        self.details: Details | None = None
        self.producer: Producer | None = None
        self.inboxes: list[Inbox] | None = None
        self.ordinals: dict[tuple[Any, ...], int] | None = None
        """How many calls it has made to each method of each remote object."""
        self.started = self.entitled = self.held = False
        self.waits = 0
        self.waiting = ""
        self._layer = host.layer
        self._began = 0.0
        self._queued = perf_counter()
        host.active += 1
        stage.calls[run] = self
        self.task: asyncio.Task[None] | None = asyncio.Task(
            self._main(), loop=host.loop, name=stage.name, context=host.context.copy()
        )

    def full_details(self) -> Details:
        share = self.stage.share
        return self.details or Details(self.run, 0, (share.owner, self.run, b""), -self.run if share.keeps else 0)

    def info(self) -> CallInfo:
        details, host = self.full_details(), self.host
        execution = f"{self.stage.share.owner}-{details.execution}"
        return CallInfo(host.handle(), host.group, self.stage.name, execution, details.attempt)

    def scope(self) -> ScopeName:
        owner, number, via = self.details.scope if self.details else (self.stage.share.owner, self.run, b"")
        return ScopeName(owner, number, via or self.host.via)

    def request(self) -> Request:
        return self.details.request if self.details else ()

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            # A task that is cancelled before its first step would never run its clean-up.
            # A producer that is already closing is left to finish its own.
            if self.started and self.task is not None and not (self.producer and self.producer.closing):
                self.task.cancel()

    async def _main(self) -> None:
        stage, host = self.stage, self.host
        if self.cancelled:
            self._finish(None)
            return
        self.started = True
        CURRENT.set(self)
        outputs: list[Payload] | None = None
        ending = None
        try:
            if self.wire_details is not None:
                self._read_details()
            if not stage.keeps or (outputs := await host.keeper.claim(self)) is None:
                limiter = host.limiter
                if limiter.free > 0 and not (stage.queues and (stage.batcher or full_outlet(stage.outlets))):
                    limiter.free -= 1
                    self.entitled = self.held = True
                else:
                    await self._queue()
                if self._layer is not host.layer or self.details is not None:
                    self._apply_layers()
                if not stage.quick and host.hub.dirty:
                    host.hub.flush()  # finished results must not wait behind this call
                self._began = perf_counter()
                if stage.plain and (self.details is None or self.details.around is None):
                    result = stage.method(*self._values())
                    if type(result) is CoroutineType:
                        result = await result
                else:
                    result = await self._invoke()
                outputs = self.pack(result) if stage.batcher is None else result
                if stage.keeps and not self.cancelled and not stage.step.streams:
                    host.keeper.keep(self, outputs)
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            outputs, ending = self._handle(error)
        self._finish(None if self.cancelled else outputs, ending)

    def pack(self, result: Any) -> list[Payload]:
        stage = self.stage
        if stage.sole_outlet is None:
            return pack(stage.edges, result, stage.result_name, stage.handed_within)
        try:
            return [encode(result)]
        except Exception as error:
            raise unsendable(stage.result_name, error) from error

    def _read_details(self) -> None:
        try:
            self.details = Details(*decode(self.wire_details))
        except Exception as error:
            raise unreadable(f"A variable propagated to {self.stage.name}", error) from error

    async def _queue(self) -> None:
        stage = self.stage
        if not stage.step.batching:  # a batch takes one slot for all of its items
            self.waiting = "a slot"
            await self.host.limiter.acquire()
            self.entitled = self.held = True
            self.waiting = ""
        while slow := next((outlet for outlet in stage.outlets if outlet.holds_back(self.run)), None):
            await self.aside(slow.wait(self.run), "a reader to take its earlier results")

    def _apply_layers(self) -> None:
        if self._layer is not self.host.layer:  # persisted since this call's context was copied
            for variable, value in self.host.layer.items():
                variable.set(value)
        apply_request(self.request())

    def _values(self) -> list[Any]:
        """Decode the inputs, and let go of their payloads."""
        stage = self.stage
        inputs = self._take_inputs() if stage.fed_specially else self.inputs
        self.inputs = []
        try:
            return [decode(inputs[0])] if stage.takes == 1 else [decode(payload) for payload in inputs[: stage.takes]]
        except Exception as error:
            raise unreadable(f"An argument of {stage.name}", error) from error

    def _take_inputs(self) -> list[Any]:
        """Pay for large inputs, and put a reader in place of each stream."""
        inputs, self.inputs = self.inputs, []
        for inlet, payload in zip(self.stage.inlets, inputs, strict=False):
            if type(payload) is Parcel:
                inlet.pay(payload)
            elif type(payload) is Inbox:
                self.inboxes = [*(self.inboxes or ()), payload]
                inputs[inlet.position] = Reader(payload)
                if inlet.edge.late:
                    payload.credit()
        return inputs

    def _arguments(self) -> tuple[Any, dict[str, Any]]:
        step, values = self.stage.step, self._values()
        if step.args is None:
            args, kwargs = values[0]
            return args, kwargs
        parts = [(value,) if len(edge.parts) == 1 else value for edge, value in zip(step.inlets, values, strict=False)]
        try:
            args = [fill(template, parts, restore) for template in step.args]
            return args, {name: fill(template, parts, restore) for name, template in step.kwargs.items()}
        except Exception as error:
            raise unreadable(f"A constant of {step.name}", error) from error

    async def _invoke(self) -> Any:
        stage = self.stage
        args, kwargs = self._arguments()
        around = self.details and self.details.around
        with around(self.info()) if around else contextlib.nullcontext():
            if stage.batcher is not None:
                (item,) = args or kwargs.values()
                return await stage.batcher.submit(self, item)
            result = stage.method(*args, **kwargs)
            if stage.step.streams:
                self.producer = Producer(self, result)
                return await self.producer.run()
            return await result if inspect.iscoroutine(result) else result

    def _handle(self, error: BaseException) -> tuple[list[Payload] | None, Payload]:
        """Report an exception. Give the outputs, and the ending for the readers of this call's stream."""
        stage, host = self.stage, self.host
        if self.cancelled:
            return None, None
        if isinstance(error, BaseExceptionGroup) and error.split(Return)[1] is None:  # from a task group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
        if isinstance(error, Return):
            try:
                stage.share.fail(self.run, RETURNED, encode(error.value))
                return None, None
            except Exception as reason:
                error = unsendable(f"The value that {stage.name} gave to Return", reason)
        stage.tally.errors += 1
        if isinstance(error, Gone):
            stage.share.fail(self.run, FAULTED, (stage.step.actor, error.reason))
        elif host.exit is not None and current_backend().is_exit(error):
            stage.share.fail(self.run, STOPPED, "exit_actor() was called")
            host.exit()
        else:
            failure = pack_failure(error, f"node {stage.name}, on actor {stage.step.actor}")
            ordered = any(edge.carries is Carries.SIGNAL and edge.target != CALLER for edge in stage.edges)
            if self.producer and self.producer.windows and not ordered:
                return [None] * len(stage.edges), failure  # its readers raise it, after the items that it gave
            stage.share.fail(self.run, RAISED, failure)
        return None, None

    def _finish(self, outputs: list[Payload] | None, ending: Payload = None) -> None:
        stage, host = self.stage, self.host
        ended = perf_counter()
        host.active -= 1
        # Send first, and tidy up while the reader is at work.
        outlet = stage.sole_outlet
        if outlet is not None and outputs is not None and type(outputs[0]) is not Parcel:
            outlet.link.emit((PUT, outlet.port, self.run, outlet.id, self.wire_details, outputs[0]), not host.active)
        else:
            self._send(outputs, ending)
        del stage.calls[self.run]
        self.task = self.producer = None
        self.give_up_slot()
        if stage.fed_specially:
            self._take_inputs()
            for inbox in self.inboxes or ():
                inbox.leave(cut=True)
        if stage.keeps:
            host.keeper.release(self)
        if self._began:
            self._record(ended, outputs is not None and ending is None)
        if host.stopping and not host.active:
            host.idle.set()

    def _send(self, outputs: list[Payload] | None, ending: Payload) -> None:
        stage = self.stage
        if stage.share.dropped:
            return
        if self.producer is not None:
            self.producer.end(SKIP if outputs is None else ending)
        for index, outlet in enumerate(stage.outlets):
            payload = SKIP if outputs is None else outputs[index]
            if not stage.ordinary:
                carries = outlet.edge.carries
                if carries is Carries.TURN:
                    outlet.put(self.run + 1, None, None)
                    continue
                if carries is Carries.STREAM and self.producer is not None:
                    continue
                if carries is Carries.ORDER:
                    payload = None
            if outlet.put(self.run, self.wire_details, payload):
                stage.queues = True
        self.host.hub.settle(not self.host.active)

    def _record(self, ended: float, succeeded: bool) -> None:
        stage, began = self.stage, self._began
        running = ended - began
        stage.quick = running < BATCH_SECONDS
        tally = stage.tally
        tally.calls += 1
        tally.queued += began - self._queued
        tally.running += running
        if (details := self.details) is not None and details.trace:
            start = time() - (perf_counter() - began)
            times = start - (began - self._queued), start, start + running
            span = Span(details.execution, details.attempt, stage.step.id, *times, succeeded)
            stage.share.record.add_span(details.trace, span)
