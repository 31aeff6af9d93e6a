"""Ray's DAG nodes as asyncdag's, and the calls to plain Ray actors that they stand for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.dag import ClassMethodNode, DAGNode, InputAttributeNode, InputNode, MultiOutputNode
from ray.exceptions import RayTaskError

from ..._codec.exceptions import set_attributes
from ..._errors import CompileError, RemoteTraceback
from ..._graph.capturing import make_template
from ..._graph.placeholders import Binding, Foreign, Placeholder
from ..._interfaces import Gone
from . import private
from .deaths import DEATHS, reason
from .pickling import for_plain_actor


@dataclass
class _PlainCall:
    handle: ActorHandle
    method: str
    options: dict[str, object]

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self.handle, self.method).options(**self.options)
        refs = method.remote(*map(for_plain_actor, args), **{k: for_plain_actor(v) for k, v in kwargs.items()})
        try:
            return tuple([await ref for ref in refs]) if isinstance(refs, list) else await refs
        except asyncio.CancelledError:
            ray.cancel(refs[0] if isinstance(refs, list) else refs)
            raise
        except RayTaskError as error:
            cause = error.cause
            set_attributes(cause, {"__cause__": RemoteTraceback(f"\n{error}")})
        except DEATHS as error:
            raise Gone(reason(error)) from None
        raise cause


def adopt(node: DAGNode, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]) -> object:
    if isinstance(node, InputNode | InputAttributeNode):
        if inputs is None:
            raise CompileError("Ray's InputNode cannot be used inside a function. Use the function's parameters.")
        if isinstance(node, InputNode):
            return inputs[0]
        return getattr(inputs[0], node.key) if private.selects_attribute(node) else inputs[0][node.key]
    if isinstance(node, MultiOutputNode):
        return list(node.get_args())
    is_method = type(node) is ClassMethodNode  # a collective operation's node derives from it
    if is_method and node.is_class_method_output:
        return resolve(node.class_method_call)[node.output_idx]
    handle = private.bound_actor(node) if is_method else None
    if handle is None:
        raise CompileError(
            f"Of Ray's nodes, only the methods of running actors can be compiled, and this {type(node).__name__} is "
            "not one. Start an actor with .remote(), and bind its method."
        )
    method = node.get_method_name()
    options = {name: value for name, value in node.get_options().items() if value is not None}
    call = _PlainCall(handle, method, options)
    callee = Foreign(private.actor_id(handle), private.actor_class_name(handle), method, call)
    where = f"the arguments of {callee.actor}.{method}"
    args = tuple(make_template(value, where) for value in node.get_args())
    kwargs = {name: make_template(value, where) for name, value in node.get_kwargs().items()}
    return Placeholder(Binding(callee, args, kwargs, order=private.bind_index(node)))
