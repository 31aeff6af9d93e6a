"""OpenTelemetry spans. Each attempt carries its span's context and the user's `setup` to the actors."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterator

from opentelemetry import context, propagate, trace

from .._actor.calls import Call
from .._actor.context import CURRENT, Around, CallInfo
from .._codec.failures import text_of, unsendable
from .._codec.payloads import Payload
from .._codec.values import capture, restore
from .._interfaces import Backend
from .._parts import ProcessPart, parts
from .observers import Observers

_tracer = trace.get_tracer("asyncdag")


class _Installed(ProcessPart):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tokens: set[str] = set()
        """Of the setups that this process has run, or need not run."""


class _Setup:
    def __init__(self, token: str, function: Callable[[], object] | None) -> None:
        self.token = token
        self._function = function
        self._captured: tuple[Backend, Payload] | None = None

    def captured(self) -> Payload:
        """Pickle the function once for each backend, not once for each execution."""
        backend = parts[Backend]
        if self._captured is None or self._captured[0] is not backend:
            try:
                self._captured = backend, capture(self._function)
            except Exception as error:
                raise unsendable("The setup given to enable_opentelemetry", error) from error
        return self._captured[1]


def enable(function: Callable[[], object] | None, token: str | None = None) -> None:
    setup = _Setup(token or secrets.token_hex(8), function)
    parts[_Installed].tokens.add(setup.token)
    observers = parts[Observers]
    observers.start = functools.partial(_ExecutionSpan, setup)
    observers.relay = lambda: functools.partial(_resumed, setup.token, setup.captured(), _headers(None))


def _headers(parent: context.Context | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers, parent)
    return headers


class _ExecutionSpan:
    def __init__(self, setup: _Setup, name: str, execution: str) -> None:
        self._setup = setup
        self._parent = context.get_current()
        self._span = _tracer.start_span(name, self._parent, trace.SpanKind.CLIENT, {"asyncdag.execution": execution})

    @functools.cached_property
    def around(self) -> Around:
        headers = _headers(trace.set_span_in_context(self._span, self._parent))
        return functools.partial(_node_span, self._setup.token, self._setup.captured(), headers)

    def activate(self) -> None:
        context.attach(trace.set_span_in_context(self._span, self._parent))

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):  # it may not even print
                self._span.record_exception(error)
            self._span.set_status(trace.StatusCode.ERROR, f"{type(error).__name__}: {text_of(error)}")
        elif error is not None:
            self._span.set_attribute("asyncdag.cancelled", True)
        self._span.end()


@contextlib.contextmanager
def _resumed(token: str, setup: Payload, headers: dict[str, str]) -> Iterator[None]:
    """In an actor: take up the caller's context, and have the calls that this process makes traced too."""
    installed = parts[_Installed]
    if token not in installed.tokens:
        with installed.lock:
            if token not in installed.tokens:
                if (function := restore(setup)) is not None:
                    function()
                enable(function, token)
    attached = context.attach(propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(attached)


@contextlib.contextmanager
def _node_span(token: str, setup: Payload, headers: dict[str, str], call: CallInfo) -> Iterator[None]:
    attributes: dict[str, str | int] = {"asyncdag.execution": call.execution or "", "asyncdag.attempt": call.attempt}
    if call.group is not None:
        attributes["asyncdag.group"] = call.group
    if type(running := CURRENT.get()) is Call and (rank := running.node.site.rank):
        attributes["asyncdag.rank"] = rank.number
    with (
        _resumed(token, setup, headers),
        _tracer.start_as_current_span(call.node, kind=trace.SpanKind.SERVER, attributes=attributes),
    ):
        yield
