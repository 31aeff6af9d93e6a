"""From a function, or a DAG of Ray's, to the bindings that it is made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._codec.values import Symbolic
from .._errors import CompileError
from .._parts import parts
from .callables import signature_of
from .capturing import make_template
from .foreign import ForeignGraphs
from .placeholders import TRACE, Binding, Inputs, Placeholder, Trace, check_size, origin
from .templates import Hole, Template, holes, substitute


@dataclass
class Traced:
    name: str
    signature: inspect.Signature | None
    bindings: list[Binding]
    """Each after those that it depends on. Their holes hold placeholders only."""
    result: Template


def trace(source: Any) -> Traced | None:
    """Return `None` for a function that awaits, as that has no fixed set of nodes."""
    if isinstance(source, Placeholder) or parts[ForeignGraphs].is_foreign(source):
        return _Collector(None).collect("graph", None, source)
    if not callable(source):
        raise TypeError(f"compile takes a function, or a DAG built with Ray's InputNode, not {type(source).__name__}.")
    name = getattr(source, "__name__", "graph")
    if any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (source, type(source).__call__)):
        return None
    signature = signature_of(source, follow_wrapped=True)
    running = Trace()
    token = TRACE.set(running)
    try:
        result = _call(source, name, signature, Placeholder(Inputs(running)))
    finally:
        TRACE.reset(token)
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):  # a plain wrapper of such a function
        getattr(result, "close", lambda: None)()
        running.bindings.clear()
        return None
    traced = _Collector(running).collect(name, signature, result)
    running.bindings.clear()  # each refers to the trace, and that cycle would keep their actors and constants alive
    return traced


def _call(function: Callable[..., Any], name: str, signature: inspect.Signature, inputs: Placeholder[Any]) -> Any:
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
    return function(*args, **kwargs)


class _Collector:
    """Walks from the result and the recorded bindings to all that they use, without recursion."""

    def __init__(self, running: Trace | None) -> None:
        self._trace = running
        self._adopted: dict[int, tuple[object, Template]] = {}
        self._inputs: Placeholder[Any] | None = None if running else Placeholder(Inputs(None))
        self._seen: set[Binding] = set()
        self._ordered: list[Binding] = []

    def collect(self, name: str, signature: inspect.Signature | None, returned: Any) -> Traced:
        result = self._resolve(make_template(returned, f"the result of {name}"))
        for binding in [*(self._trace.bindings if self._trace else ()), *_sources([result])]:
            self._visit(binding)
        return Traced(name, signature, self._ordered, result)

    def _visit(self, root: Binding) -> None:
        stack: list[tuple[Binding | None, Iterator[Binding]]] = [(None, iter([root]))]
        while stack:
            binding, sources = stack[-1]
            source = next((source for source in sources if source not in self._seen), None)
            if source is not None:
                self._seen.add(source)
                check_size(len(self._seen))
                stack.append((source, self._expand(source)))
                continue
            stack.pop()
            if binding is not None:
                self._ordered.append(binding)

    def _expand(self, binding: Binding) -> Iterator[Binding]:
        args, kwargs, after = binding.written = binding.written or (binding.args, binding.kwargs, binding.after)
        binding.args = tuple(map(self._resolve, args))
        binding.kwargs = {name: self._resolve(template) for name, template in kwargs.items()}
        binding.after = tuple(map(self._resolve, after))
        return _sources([*binding.args, *binding.kwargs.values(), *binding.after])

    def _resolve(self, template: Template) -> Template:
        return substitute(template, self._own)

    def _own(self, hole: Hole) -> Template:
        if not isinstance(hole.node, Symbolic):
            return self._adopt(hole.node)
        if not isinstance(hole.node, Placeholder) or origin(hole.node)[0].trace is not self._trace:
            raise CompileError(
                f"{hole.node!r} belongs to another graph. Bind every node inside the function that is being compiled."
            )
        return hole

    def _placeholder(self, foreign: object) -> Any:
        (hole,) = holes(self._adopt(foreign))
        return hole.node

    def _adopt(self, foreign: object) -> Template:
        if id(foreign) not in self._adopted:
            token = TRACE.set(None)
            try:
                adopted = parts[ForeignGraphs].adopt(foreign, self._inputs, self._placeholder)
            finally:
                TRACE.reset(token)
            if isinstance(adopted, Placeholder) and isinstance(source := origin(adopted)[0], Binding):
                source.trace = self._trace
            self._adopted[id(foreign)] = foreign, self._resolve(make_template(adopted, "a node of Ray's"))
        return self._adopted[id(foreign)][1]


def _sources(templates: list[Template]) -> Iterator[Binding]:
    for template in templates:
        for hole in holes(template):
            source, _ = origin(hole.node)
            if isinstance(source, Binding):
                yield source
