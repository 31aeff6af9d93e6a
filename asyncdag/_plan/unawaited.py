"""A static check of an `async def` graph function, for an identity or type test of a node that has not been awaited.

Such a function is not traced, so `compile` inspects its bytecode once. The check reports only the tests whose subject
is certain to be a node.
"""

from __future__ import annotations

import builtins
import contextlib
from types import CodeType, FunctionType

from .._errors import CompileError
from .bytecode import CodeAnalysis, TypeTest, analyse, bind_calls, inner_codes
from .callables import layers
from .expressions import Attribute, CallExpression, Expression, Literal, Namespaces
from .specs import ActorSpec
from .type_tests import describe


def check_awaits(function: object) -> None:
    """Raise `CompileError` for a test of an unawaited node, as in `hit = cache.find.bind(key); if hit is None`."""
    for layer in layers(function):
        if isinstance(layer, FunctionType):
            closure = _closure(layer)
            _check(layer.__code__, Namespaces(closure, layer.__globals__, vars(builtins), {}))
            for inner in inner_codes(layer.__code__):
                shared = {name: value for name, value in closure.items() if name in inner.co_freevars}
                _check(inner, Namespaces(shared, layer.__globals__, vars(builtins), {}))


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            values[name] = cell.cell_contents
    return values


def _check(code: CodeType, namespaces: Namespaces) -> None:
    analysis = analyse(code)
    for test in analysis.tests.values():
        if _is_about_a_value(test, namespaces) and _is_a_node(analysis, test.subject, namespaces):
            raise CompileError(
                f"{code.co_filename}, line {test.line}: {describe(test)} tests a node that has not been "
                "awaited, which only stands for a value. Await the node, and test what that gives."
            )


def _is_about_a_value(test: TypeTest, namespaces: Namespaces) -> bool:
    """Return whether a test makes sense only for a node's value.

    It is legitimate to compare nodes with each other, or to test a node for an abstract class such as `Awaitable`.
    """
    if test.form == "is":
        return isinstance(test.other, Literal) and not test.is_assertion
    if test.form != "isinstance":
        return test.form == "match"
    classes = namespaces.value(test.classes)
    return all(type(cls) is type and cls is not object for cls in (classes if type(classes) is tuple else [classes]))


def _is_a_node(analysis: CodeAnalysis, expression: Expression, namespaces: Namespaces) -> bool:
    calls = bind_calls(analysis, expression)
    return bool(calls) and all(_binds_a_method(call, namespaces) for call in calls)


def _binds_a_method(call: CallExpression, namespaces: Namespaces) -> bool:
    """Return whether a `.bind` is that of an actor's non-streaming method. Sockets and loggers have a `bind` too."""
    match call.callee:
        case Attribute(CallExpression(Attribute(Attribute(handle, name), "options"))) | Attribute(
            Attribute(handle, name)
        ):
            spec = namespaces.value(Attribute(Attribute(handle, "_target"), "spec"))
            return isinstance(spec, ActorSpec) and name in spec.methods and not spec.methods[name].streams
    return False
