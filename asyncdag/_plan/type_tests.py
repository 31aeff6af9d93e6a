"""Decides which identity and type tests of placeholders are mistakes, while a plain `def` is traced.

A test that is meant for a node's value would be evaluated only once, on the placeholder, and every execution would then
take the same branch. Such a test is refused. But programs also test the graph that they are building:

    node = first.bind(x) if node is None else second.bind(node)

Here `None` means "no node yet", whatever the node's method returns. Such a test is accepted if the program has a `None`
of its own that could have been in the node's place.
"""

from __future__ import annotations

import builtins
import gc
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .._errors import CompileError
from .bytecode import CodeAnalysis, TypeTest, is_always_a_node
from .callables import layers
from .expressions import UNKNOWN, CallExpression, Expression, Namespaces, Variable
from .placeholders import Binding, Path, Placeholder, source_and_path
from .templates import Template, holes

_MAX_REFUSALS = 1000
"""After this many refused tests, tracing is interrupted: the function may be in a loop that only a real value ends."""


class _PlaceholderTest(NamedTuple):
    """A test that was run on a placeholder, with what its error message needs."""

    test: TypeTest
    file: str
    subject: Placeholder[Any]

    def error(self) -> CompileError:
        return CompileError(
            f"{self.file}, line {self.test.line}: {describe(self.test)} tests {self.subject!r}, which has no "
            "value while the graph is being built, so every execution would take the same branch. Make the graph's "
            "function an async def, which runs on each execution's values, or do the test inside a method."
        )


@dataclass(slots=True)
class _NoneTest:
    """One `is None` in the code that met placeholders, and so was false. It is judged once the graph is complete."""

    test: TypeTest
    code: CodeType
    expression: Expression
    """The operand that was a placeholder."""
    nodes: list[Placeholder[Any]] = field(default_factory=list)
    """The placeholders that were tested."""


def describe(test: TypeTest) -> str:
    """Return the name of a test for an error message."""
    return f"`{test.form}`" if test.form in ("is", "match", "__class__") else f"{test.form}()"


class TypeTestChecker:
    """Judges the tests that run during one trace.

    Errors are raised after the function has ended, so that an `except` in the function cannot swallow them.
    """

    def __init__(self) -> None:
        self.has_own_none = False
        """Whether the program has been seen to use a `None` of its own, which may mean "no node yet"."""
        self.interrupted = False
        """Whether `judge` has raised, which makes Python remove the trace function."""
        self._refused: list[_PlaceholderTest] = []
        self._none_tests: dict[int, _NoneTest] = {}
        """By the `id` of the `TypeTest`."""
        self._between_nodes: dict[int, _PlaceholderTest] = {}
        """The `is` tests that have compared two different placeholders, by the `id` of the `TypeTest`."""
        self._matched_itself: set[int] = set()
        """The ids of the `is` tests that have compared a placeholder with itself."""

    def judge(self, test: TypeTest, namespaces: Namespaces, analysis: CodeAnalysis, code: CodeType) -> None:
        """Evaluate the operands of a test that is about to run. Accept it, refuse it, or note it for a later check."""
        file = code.co_filename
        subject, other = namespaces.value(test.subject), namespaces.value(test.other)
        expression = test.subject
        if test.form != "is":
            is_shadowed = test.other is not None and other is not getattr(builtins, test.form)
            if type(subject) is Placeholder and not is_shadowed:
                self._refuse(_PlaceholderTest(test, file, subject))
            return
        if type(subject) is not Placeholder:
            subject, other, expression = other, subject, test.other
        if type(subject) is not Placeholder:
            self.has_own_none |= subject is None and other is None
            return
        source, path = source_and_path(subject)
        if type(other) is Placeholder:
            if subject is other:
                self._matched_itself.add(id(test))
            else:
                self._between_nodes.setdefault(id(test), _PlaceholderTest(test, file, subject))
        elif not isinstance(source, Binding):
            self._refuse(_PlaceholderTest(test, file, subject))
        elif other is None and test.is_assertion:
            return
        elif other is None and (none_test := self._none_tests.get(id(test))):
            none_test.nodes.append(subject)
        # If the operand can only ever be a node, `is None` must be meant for its value, and the last branch applies.
        elif other is None and not is_always_a_node(analysis, expression):
            self.has_own_none |= isinstance(expression, CallExpression) and expression.name == "get"
            self._none_tests[id(test)] = _NoneTest(test, code, expression, [subject])
        elif not _cannot_give(source, path, other):
            self._refuse(_PlaceholderTest(test, file, subject))

    def _refuse(self, tested: _PlaceholderTest) -> None:
        self._refused.append(tested)
        if len(self._refused) == _MAX_REFUSALS:
            self.interrupted = True
            raise tested.error()

    def check(self) -> None:
        """Raise `CompileError` for the first test that was meant for a value."""
        if self._refused:
            raise self._refused[0].error()
        for key, tested in self._between_nodes.items():
            # A test that matched at least once is about the graph, as in `for other in nodes: if other is not node`.
            if key not in self._matched_itself:
                raise tested.error()

    def check_none_tests(self, bindings: Iterable[Binding], result: Template) -> None:
        """Raise `CompileError` for the first `is None` test of a node where `None` cannot mean "no node yet".

        The test is accepted if the node may have been absent and the graph reads its value, if the node is used in
        `after=`, or if its value can never be `None`.
        """
        if not self._none_tests:
            return
        read, followed = _sources([result]), set[object]()
        for binding in bindings:
            read |= _sources([*binding.args, *binding.kwargs.values()])
            followed |= _sources(binding.after)
        for none_test in self._none_tests.values():
            may_be_absent = self.has_own_none or _defaults_to_none(none_test.code, none_test.expression)
            for node in none_test.nodes:
                source, path = source_and_path(node)
                is_optional = may_be_absent and source in read
                orders = source in followed and not path
                if not (is_optional or orders or _cannot_give(source, path, None)):
                    raise _PlaceholderTest(none_test.test, none_test.code.co_filename, node).error()


def _sources(templates: Iterable[Template]) -> set[object]:
    """Return the bindings and graph inputs that these templates use."""
    return {source_and_path(hole.node)[0] for template in templates for hole in holes(template)}


def _defaults_to_none(code: CodeType, expression: Expression) -> bool:
    """Return whether an expression is a parameter whose default is `None`."""
    positional = code.co_varnames[: code.co_argcount]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if not isinstance(expression, Variable) or expression.name not in parameters:
        return False
    # A frame has only the code, and the defaults are on the function. The collector finds that unless it is frozen.
    named = inspect.getmodule(code)
    for name in code.co_qualname.split("."):
        named = inspect.getattr_static(named, name, None)
    for function in [*layers(named), *gc.get_referrers(code)]:
        if type(function) is FunctionType and function.__code__ is code:
            defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
            if (defaults | (function.__kwdefaults__ or {})).get(expression.name, UNKNOWN) is None:
                return True
    return False


def _cannot_give(source: object, path: Path, other: object) -> bool:
    """Return whether a placeholder's value can never be `other`, so that `is` gives the same answer for both.

    No method can return a sentinel that its caller made with `object()`. A stream, or a mesh's list of results, is
    never `None`.
    """
    if other is None:
        return not path and isinstance(source, Binding) and (source.streams or source.on_mesh)
    return type(other) is object and other is not UNKNOWN
