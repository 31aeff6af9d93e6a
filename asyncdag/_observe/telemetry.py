"""`enable_opentelemetry`. It is apart from `spans.py` so that OpenTelemetry is imported only when it is turned on."""

from __future__ import annotations

from collections.abc import Callable


def enable_opentelemetry(setup: Callable[[], object] | None = None) -> None:
    """Make an OpenTelemetry span for each later execution and direct call of this process, and for each of their nodes.

    It needs the `opentelemetry-api` package, and cannot be turned off again.

    An execution or a direct call has a `CLIENT` span under the caller's current span, named after the graph's function
    or the method. It has the attribute `asyncdag.execution`, and `asyncdag.cancelled` if it was cancelled.

    Each call of a node has a `SERVER` span under its execution's, named after the node. It has the attributes
    `asyncdag.execution` and `asyncdag.attempt`, with `asyncdag.group` in a concurrency group and `asyncdag.rank` on a
    mesh. That span is the current one inside the method, so your own spans and the calls that the method makes go under
    it. Baggage travels too. An exception marks both spans as errors. Each item of a batch has a span, but the batch
    method itself runs under none.

    An actor that is killed loses the spans that it has not exported. To flush them on `stop`, call the provider's
    `force_flush` at the end of `lifespan`.

    Args:
        setup: A function that installs a tracer provider. It is run once in each actor's process, before the first
            traced node there. It is not run in this process, so call it here yourself. A process can have only one
            provider, so an actor with several callers runs only the first `setup` that reaches it. Leave it out if
            the actors get a provider in some other way.

    Raises:
        TypeError: If `setup` is not callable.
        ImportError: If OpenTelemetry is not installed.

    Example:
        ```py
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        import asyncdag


        def setup():
            provider = TracerProvider()
            provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
            trace.set_tracer_provider(provider)


        class Worker(asyncdag.Actor):
            async def double(self, x):
                return 2 * x


        setup()
        asyncdag.enable_opentelemetry(setup)
        await Worker.remote().double(21)  # Exports a client span and a server span, both named Worker.double.
        ```
    """
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function that installs a tracer provider, not {type(setup).__name__}.")
    try:
        from . import spans
    except ImportError as error:
        error.add_note("enable_opentelemetry needs OpenTelemetry: pip install opentelemetry-api.")
        raise
    spans.enable(setup)
