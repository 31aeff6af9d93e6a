"""Translates the nodes of Ray's DAG API into asyncdag nodes.

Importing this module also patches Ray's `FunctionNode` and `ClassMethodNode`, so that they behave like asyncdag's
placeholders inside a graph's function. There, a Ray node captures its constant arguments when it is bound, can be
awaited, and raises if it is tested for truth or compared. Outside a graph's function, Ray's nodes behave as usual.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from ray.dag import ClassMethodNode, DAGNode, FunctionNode, InputAttributeNode, InputNode, MultiOutputNode

from ..._errors import CompileError
from ..._plan.placeholders import TRACE, Binding, ForeignCallee, Placeholder
from ..._plan.shapes import BINDER
from ..._plan.template_builder import make_template
from ..._plan.templates import Template
from . import private
from .dag_calls import MethodCall, TaskCall

_CAPTURED = "_asyncdag_arguments"
"""The attribute in which a Ray DAG node keeps its arguments as they were when a graph's function bound it."""


def adopt(node: DAGNode, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]) -> object:
    """Translate one node of a Ray DAG into a placeholder, or into a list of outputs for a `MultiOutputNode`.

    `inputs` stands for the graph's arguments. It is `None` if the node is used inside a graph's function, where Ray's
    `InputNode` is not allowed. `resolve` returns the placeholder for another node of the same DAG.
    """
    if isinstance(node, InputNode | InputAttributeNode):
        if inputs is None:
            raise CompileError("Ray's InputNode cannot be used inside a function. Use the function's parameters.")
        if isinstance(node, InputNode):
            return inputs[0]
        return getattr(inputs[0], node.key) if private.selects_attribute(node) else inputs[0][node.key]
    if isinstance(node, MultiOutputNode):
        return list(node.get_args())
    if isinstance(node, FunctionNode):
        return Placeholder(_binding(node, _task(node)))
    is_method = type(node) is ClassMethodNode  # Not `isinstance`: a collective operation's node is a subclass.
    if is_method and node.is_class_method_output:
        return resolve(node.class_method_call)[node.output_idx]
    handle = private.bound_actor(node) if is_method else None
    if handle is None:
        raise CompileError(
            f"Of Ray's nodes, only tasks and the methods of running actors can be compiled, and this "
            f"{type(node).__name__} is neither. Start an actor with .remote(), and bind its method."
        )
    actor, method = private.actor_class_name(handle), node.get_method_name()
    callee = ForeignCallee(
        private.actor_id(handle), actor, f"{actor}.{method}", MethodCall(handle, method, _options(node))
    )
    binding = _binding(node, callee)
    binding.order = private.bind_index(node)
    return Placeholder(binding)


def _task(node: FunctionNode) -> ForeignCallee:
    """Describe the function that a task node calls, or raise `CompileError` if the task cannot be a node."""
    function, options = private.bound_function(node), _options(node)
    name, count = function.__name__, options.get("num_returns", 1)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise CompileError(
            f"The task {name} is a generator, which cannot be a node. Return a list, or make it an actor's method."
        )
    if not isinstance(count, int) or count < 1:
        raise CompileError(f"The task {name} has num_returns={count!r}, but a node needs a result. Leave that out.")
    return ForeignCallee(None, "Ray worker", name, TaskCall(function, options))


def _options(node: DAGNode) -> dict[str, object]:
    return {name: value for name, value in node.get_options().items() if value is not None}


def _binding(node: DAGNode, callee: ForeignCallee) -> Binding:
    args, kwargs = vars(node).get(_CAPTURED) or _capture(node, callee.name)
    return Binding(callee, args, kwargs)


def _capture(node: DAGNode, name: str) -> tuple[tuple[Template, ...], dict[str, Template]]:
    where = f"the arguments of {name}"
    args = tuple(make_template(value, where) for value in node.get_args())
    return args, {keyword: make_template(value, where) for keyword, value in node.get_kwargs().items()}


def _capturing(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a Ray DAG node's `__init__`, so that a node which a graph's function binds captures its arguments.

    Ray keeps the argument objects themselves, and the function could mutate them before it uses the node.
    """

    @functools.wraps(init)
    def capturing(node: DAGNode, /, *args: Any, **kwargs: Any) -> None:
        init(node, *args, **kwargs)
        if _is_in_a_graph():
            name = private.bound_function(node).__name__ if isinstance(node, FunctionNode) else node.get_method_name()
            vars(node)[_CAPTURED] = _capture(node, name)

    return capturing


def _is_in_a_graph() -> bool:
    return TRACE.get() is not None or BINDER.get() is not None


def _await(node: DAGNode) -> Generator[Any, None, Any]:
    if (binder := BINDER.get()) is None:
        raise TypeError(
            f"A {type(node).__name__} can be awaited only in an async def that is given to asyncdag.compile. "
            "Elsewhere, use .remote in place of .bind."
        )
    return binder.adopt(node).__await__()  # type: ignore[no-any-return]


def _bool(node: DAGNode) -> bool:
    _refuse_in_a_graph(node, "tested for truth")
    return True


def _eq(node: DAGNode, other: object) -> Any:
    if other is not node:  # Allow a comparison with itself, which a dict lookup can make.
        _refuse_in_a_graph(node, "compared")
    return NotImplemented


def _refuse_in_a_graph(node: DAGNode, use: str) -> None:
    """Raise `CompileError` if a graph's function is running.

    A Ray DAG node is always true and equals nothing but itself, so the function would take the same branch whatever the
    node's result.
    """
    if _is_in_a_graph():
        raise CompileError(
            f"A {type(node).__name__} only stands for a result, so it cannot be {use}. "
            "Make the graph's function an async def, and await the node first."
        )


for _kind in (FunctionNode, ClassMethodNode):
    _kind.__init__ = _capturing(_kind.__init__)
    _kind.__await__, _kind.__bool__, _kind.__eq__ = _await, _bool, _eq
