"""Tracing, the first stage of `compile`: from a plain `def`, or a Ray DAG, to the bindings that make up the graph.

`trace` calls the function once with placeholders, checks that the function did not treat them as values, and returns a
`TracedGraph` for the planner.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from .._errors import CompileError
from .._parts import parts
from .._wire.values import Symbolic
from .callables import signature_of
from .foreign import ForeignGraphs
from .placeholders import TRACE, Binding, GraphInputs, Placeholder, Trace, check_size, source_and_path
from .template_builder import make_template
from .templates import Hole, Template, holes, substitute
from .type_tests import TypeTestChecker
from .unawaited import check_awaits
from .variables import Travelling, VariableSnapshot
from .watcher import InstructionWatcher


@dataclass
class TracedGraph:
    """The result of tracing, and the input of planning."""

    name: str
    signature: inspect.Signature | None
    """`None` if there was no function to trace, as for a Ray DAG."""
    bindings: list[Binding]
    """In topological order. Their holes hold only placeholders, as foreign nodes have been translated."""
    result: Template


def trace(source: Any, travelling: Travelling = tuple) -> TracedGraph | None:
    """Trace a function or a DAG. Return `None` for a function that awaits, because it has no fixed set of nodes.

    `travelling` lists the context variables that travel with each node, which a plain `def` must not change.
    """
    if isinstance(source, Placeholder) or parts[ForeignGraphs].is_foreign(source):
        return _Collector(None).collect("graph", None, source)
    if not callable(source):
        raise TypeError(f"compile takes a function, or a DAG built with Ray's InputNode, not {type(source).__name__}.")
    name = getattr(source, "__name__", "graph")
    if any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (source, type(source).__call__)):
        check_awaits(source)
        return None
    return _trace_function(source, name, travelling)


def _trace_function(function: Callable[..., Any], name: str, travelling: Travelling) -> TracedGraph | None:
    signature = signature_of(function, follow_wrapped=True)
    args, kwargs = _arguments(name, signature, Placeholder(GraphInputs(running := Trace())))
    checker, variables = TypeTestChecker(), VariableSnapshot(travelling, copy_context())
    context = copy_context()
    context.run(TRACE.set, running)
    try:
        try:
            with InstructionWatcher(function, checker):
                result = context.run(function, *args, **kwargs)
        except Exception:
            checker.check()  # A type test of a placeholder may have caused the exception, so report the test first.
            raise
        if inspect.iscoroutine(result) or inspect.isasyncgen(result):  # A plain `def` that wraps an `async def`.
            getattr(result, "close", lambda: None)()
            check_awaits(function)
            return None
        checker.check()
        variables.check(name, [*running.contexts, context])
        traced = context.run(_Collector(running).collect, name, signature, result)
        checker.check_none_tests(traced.bindings, traced.result)
        return traced
    finally:
        # Break the reference cycles through the trace, which would keep actors and constants alive.
        running.bindings.clear()
        running.contexts.clear()


def _arguments(name: str, signature: inspect.Signature, inputs: Placeholder[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments for the traced function: the placeholder `inputs[i]` for parameter number i."""
    args, kwargs = [], {}
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CompileError(
                f"{name} takes {parameter}, but a graph has a fixed set of inputs. Name each, or take one list or dict."
            )
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = inputs[index]
        else:
            args.append(inputs[index])
    return args, kwargs


class _Collector:
    """Puts a graph's bindings in topological order, and replaces foreign nodes with placeholders on the way.

    It searches depth first from the recorded bindings and from the result. The search has its own stack, because a
    chain of nodes may be longer than Python's recursion limit.
    """

    def __init__(self, running: Trace | None) -> None:
        self._trace = running
        self._adopted: dict[int, tuple[object, Template]] = {}
        """The translation of each foreign node, by `id`. The node is stored too, so that its `id` is not reused."""
        self._inputs: Placeholder[Any] | None = None if running else Placeholder(GraphInputs(None))
        """What Ray's `InputNode` translates to. It is `None` in a function, which has parameters instead."""
        self._seen: set[Binding] = set()
        self._ordered: list[Binding] = []

    def collect(self, name: str, signature: inspect.Signature | None, returned: Any) -> TracedGraph:
        result = self._resolve(make_template(returned, f"the result of {name}"))
        for binding in [*(self._trace.bindings if self._trace else ()), *_sources([result])]:
            if binding not in self._seen:
                self._visit(binding)
        return TracedGraph(name, signature, self._ordered, result)

    def _visit(self, root: Binding) -> None:
        stack = [self._enter(root)]
        while stack:
            binding, sources = stack[-1]
            for source in sources:
                if source not in self._seen:
                    stack.append(self._enter(source))
                    break
            else:
                stack.pop()
                self._ordered.append(binding)

    def _enter(self, binding: Binding) -> tuple[Binding, Iterator[Binding]]:
        self._seen.add(binding)
        check_size(len(self._seen))
        return binding, self._expand(binding)

    def _expand(self, binding: Binding) -> Iterator[Binding]:
        """Resolve the holes in a binding's templates, and return the bindings that it depends on."""
        args, kwargs, after = binding.original_templates = binding.original_templates or (
            binding.args,
            binding.kwargs,
            binding.after,
        )
        binding.args = tuple(map(self._resolve, args))
        binding.kwargs = {name: self._resolve(template) for name, template in kwargs.items()} if kwargs else kwargs
        binding.after = tuple(map(self._resolve, after)) if after else after
        return _sources([*binding.args, *binding.kwargs.values(), *binding.after])

    def _resolve(self, template: Template) -> Template:
        return substitute(template, self._resolve_hole)

    def _resolve_hole(self, hole: Hole) -> Template:
        """Translate the hole's node if it is foreign. Otherwise check that it belongs to this graph."""
        if not isinstance(hole.node, Symbolic):
            return self._adopt(hole.node)
        if not isinstance(hole.node, Placeholder) or source_and_path(hole.node)[0].trace is not self._trace:
            raise CompileError(
                f"{hole.node!r} belongs to another graph. Bind every node inside the function that is being compiled."
            )
        return hole

    def _placeholder(self, foreign: object) -> Any:
        (hole,) = holes(self._adopt(foreign))
        return hole.node

    def _adopt(self, foreign: object) -> Template:
        """Return the template that a foreign node translates to. Each node is translated only once."""
        if id(foreign) not in self._adopted:
            token = TRACE.set(None)
            try:
                adopted = parts[ForeignGraphs].adopt(foreign, self._inputs, self._placeholder)
            finally:
                TRACE.reset(token)
            if isinstance(adopted, Placeholder) and isinstance(source := source_and_path(adopted)[0], Binding):
                source.trace = self._trace
            self._adopted[id(foreign)] = foreign, self._resolve(make_template(adopted, "a node of Ray's"))
        return self._adopted[id(foreign)][1]


def _sources(templates: list[Template]) -> Iterator[Binding]:
    """Yield the bindings whose results these templates use."""
    for template in templates:
        for hole in holes(template):
            source, _ = source_and_path(hole.node)
            if isinstance(source, Binding):
                yield source
