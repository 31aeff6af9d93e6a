"""OpenTelemetry spans. Each attempt carries its span's context and the user's `setup` to the actors."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry import context, propagate, trace

from .._actor.context import CallInfo
from .._caller.executions.executions import Observers
from .._codec import values as codec
from .._codec.failures import unsendable
from .._interfaces import Backend, Payload, current_backend

_tracer = trace.get_tracer("asyncdag")
_lock = threading.RLock()
_installed: set[str] = set()
"""The tokens of the setups that this process has run, or need not run."""


class _Setup:
    def __init__(self, token: str, function: Callable[[], object] | None) -> None:
        self.token = token
        self._function = function
        self._captured: tuple[Backend, Payload] | None = None

    def captured(self) -> Payload:
        """Pickle the function once for each backend, not once for each execution."""
        backend = current_backend()
        if self._captured is None or self._captured[0] is not backend:
            try:
                self._captured = backend, codec.capture(self._function)
            except Exception as error:
                raise unsendable("The setup given to enable_opentelemetry", error) from error
        return self._captured[1]


def enable(function: Callable[[], object] | None, token: str | None = None) -> None:
    setup = _Setup(token or secrets.token_hex(8), function)
    _installed.add(setup.token)
    start: Callable[[str, str], Any] = functools.partial(_ExecutionSpan, setup)
    Observers.start = start
    Observers.relay = lambda: functools.partial(_resumed, setup.token, setup.captured(), _headers(None))


def _headers(parent: context.Context | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers, parent)
    return headers


class _ExecutionSpan:
    """Its span is made on first use, as `compile` makes an execution that never runs."""

    def __init__(self, setup: _Setup, name: str, execution: str) -> None:
        self._setup = setup
        self._name = name
        self._execution = execution
        self._parent = context.get_current()
        self._began = time.time_ns()

    @functools.cached_property
    def _span(self) -> trace.Span:
        attributes = {"asyncdag.execution": self._execution}
        return _tracer.start_span(self._name, self._parent, trace.SpanKind.CLIENT, attributes, start_time=self._began)

    @functools.cached_property
    def around(self) -> Any:
        headers = _headers(trace.set_span_in_context(self._span, self._parent))
        return functools.partial(_node_span, self._setup.token, self._setup.captured(), headers)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._span.record_exception(error)
            self._span.set_status(trace.StatusCode.ERROR, f"{type(error).__name__}: {error}")
        elif error is not None:
            self._span.set_attribute("asyncdag.cancelled", True)
        self._span.end()


@contextlib.contextmanager
def _resumed(token: str, setup: Payload, headers: dict[str, str]) -> Iterator[None]:
    """In an actor: take up the caller's context, and have the calls that this process makes traced too."""
    if token not in _installed:
        with _lock:
            if token not in _installed:
                if (function := codec.restore(setup)) is not None:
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
    with (
        _resumed(token, setup, headers),
        _tracer.start_as_current_span(call.node, kind=trace.SpanKind.SERVER, attributes=attributes),
    ):
        yield
