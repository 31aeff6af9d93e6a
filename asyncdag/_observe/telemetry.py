"""The switch for OpenTelemetry, which is imported only when it is turned on."""

from __future__ import annotations

from collections.abc import Callable


def enable_opentelemetry(setup: Callable[[], object] | None = None) -> None:
    """From now on, make a span for each execution and direct call of this process, and for each of their nodes.

    `setup` is run once in each actor's process, before its first such node, to install a tracer provider there. It is
    not run in this process.
    """
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function that installs a tracer provider, not {type(setup).__name__}.")
    try:
        from . import spans
    except ImportError as error:
        error.add_note("enable_opentelemetry needs OpenTelemetry: pip install 'asyncdag[otel]'.")
        raise
    spans.enable(setup)
