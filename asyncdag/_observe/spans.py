"""The OpenTelemetry observer, which makes a client span for each execution and a server span for each call.

Each attempt carries its execution's span context to the actors, together with the user's `setup` function. So an actor
needs no configuration of its own: it turns tracing on when its first traced call arrives.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from opentelemetry import context, propagate, trace

from .._interfaces import Backend
from .._parts import ProcessPart, parts
from .._runtime.context import CURRENT, Around, CallInfo
from .._wire.failures import text_of, unsendable
from .._wire.payloads import Payload
from .._wire.values import capture, restore
from .._worker.call import Call
from .observers import Observers

_tracer = trace.get_tracer("asyncdag")


class _Installed(ProcessPart):
    """How far tracing has been set up in this process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.enabled = False
        self.has_setup = False
        """Whether the process has run a caller's `setup`, or has its own. It can have only one tracer provider."""

    def needs(self, setup: Payload | None) -> bool:
        """Return whether this process still has to set up tracing for a caller with this `setup`, or with none."""
        return not (self.enabled if setup is None else self.has_setup)


class _Setup:
    """The user's `setup` function, and its pickle."""

    def __init__(self, function: Callable[[], object] | None) -> None:
        self._function = function
        self._captured: tuple[Backend, Payload] | None = None

    def captured(self) -> Payload | None:
        """Return the pickled function, or `None`. It is pickled once for each backend, not for each execution."""
        if self._function is None:
            return None
        backend = parts[Backend]
        if self._captured is None or self._captured[0] is not backend:
            try:
                self._captured = backend, capture(self._function)
            except Exception as error:
                raise unsendable("The setup given to enable_opentelemetry", error) from error
        return self._captured[1]


def enable(function: Callable[[], object] | None) -> None:
    """Install the hooks that trace this process's executions. `function` is the `setup` to send to actors."""
    setup, observers, installed = _Setup(function), parts[Observers], parts[_Installed]
    observers.start = functools.partial(_ExecutionSpan, setup)
    observers.relay = lambda: functools.partial(_resumed, setup.captured(), _headers(None))
    installed.enabled = True
    installed.has_setup |= function is not None


def _headers(parent: context.Context | None) -> dict[str, str]:
    """Return the propagation headers of an OpenTelemetry context, or of the current context if given `None`."""
    headers: dict[str, str] = {}
    propagate.inject(headers, parent)
    return headers


class _ExecutionSpan:
    """The `Observer` of one execution, which holds the execution's client span."""

    def __init__(self, setup: _Setup, name: str, execution: str) -> None:
        self._setup = setup
        self._parent = context.get_current()
        self._span = _tracer.start_span(name, self._parent, trace.SpanKind.CLIENT, {"asyncdag.execution": execution})

    @functools.cached_property
    def around(self) -> Around:
        headers = _headers(trace.set_span_in_context(self._span, self._parent))
        return functools.partial(_node_span, self._setup.captured(), headers)

    def activate(self) -> None:
        context.attach(trace.set_span_in_context(self._span, self._parent))

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):  # The exception's `__str__` may raise.
                self._span.record_exception(error)
            self._span.set_status(trace.StatusCode.ERROR, f"{type(error).__name__}: {text_of(error)}")
        elif error is not None:
            self._span.set_attribute("asyncdag.cancelled", True)
        self._span.end()


@contextlib.contextmanager
def _resumed(setup: Payload | None, headers: dict[str, str]) -> Iterator[None]:
    """In an actor, enter the caller's trace context. First set up tracing, so that the actor's own calls are traced."""
    installed = parts[_Installed]
    if installed.needs(setup):
        with installed.lock:
            if installed.needs(setup):
                if (function := None if setup is None else restore(setup)) is not None:
                    function()
                enable(function)
    attached = context.attach(propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(attached)


@contextlib.contextmanager
def _node_span(setup: Payload | None, headers: dict[str, str], call: CallInfo) -> Iterator[None]:
    """In an actor, run one call inside a server span, as a child of its execution's span."""
    attributes: dict[str, str | int] = {"asyncdag.execution": call.execution or "", "asyncdag.attempt": call.attempt}
    if call.group is not None:
        attributes["asyncdag.group"] = call.group
    if type(running := CURRENT.get()) is Call and (rank := running.node.partition.rank):
        attributes["asyncdag.rank"] = rank.number
    with (
        _resumed(setup, headers),
        _tracer.start_as_current_span(call.node, kind=trace.SpanKind.SERVER, attributes=attributes),
    ):
        yield
