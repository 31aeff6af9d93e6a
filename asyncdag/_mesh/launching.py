"""`mesh`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast

from .._caller.handles.actors import Actor, Launcher, check_count, handle_of_new
from .._caller.handles.stopping import current_inventory
from .._codec.values import capture, is_marked
from .._graph.specs import ActorSpec, MethodSpec
from .._interfaces import ActorConfig
from . import groups
from .leaders import Leader
from .ranks import MeshConfig
from .signatures import Mesh

A = TypeVar("A")
P = ParamSpec("P")

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_PLACING = ("scheduling_strategy", "placement_group", "placement_group_bundle_index", "fallback_strategy")


class MeshLauncher(Generic[P, A]):
    """An actor class with options, and the shape of a mesh."""

    def __init__(
        self, actor: Launcher[P, A], size: int, process_group: str | None, strategy: str, grace: float
    ) -> None:
        options, name = actor._options, actor._cls.__name__
        if options.get("concurrency_groups"):
            raise ValueError(
                f"{name} has concurrency groups, but a mesh takes one call at a time. Leave the groups out."
            )
        if placing := [option for option in _PLACING if options.get(option) is not None]:
            raise ValueError(f"A mesh makes a placement group of its own, so it takes no {placing[0]}. Use strategy=.")
        if process_group == "nccl" and (options.get("num_gpus") or 0) < 1:
            raise ValueError(f"process_group='nccl' needs a whole GPU for each rank. Use {name}.options(num_gpus=1).")
        self._actor = actor
        self._shape = size, process_group, strategy, grace

    def options(self, **options: Any) -> MeshLauncher[P, A]:
        """Return the mesh with these actor options on top of its own."""
        return MeshLauncher(self._actor.options(**options), *self._shape)

    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> Mesh[A]:
        """Start every rank with these arguments, and return the mesh's handle without waiting for them."""
        size, process_group, strategy, grace = self._shape
        config, options = self._actor._prepare(args, kwargs)
        backend = current_inventory().backend
        if process_group is not None and backend.is_one_process:
            raise ValueError(
                f"process_group={process_group!r} needs a process for each rank, but the local backend has only one. "
                "Run this mesh on Ray, or leave process_group out."
            )
        if is_marked(config.recipe):
            raise TypeError(
                "__init__ takes no scatter(...). Give every rank the list, to index by current_mesh().rank."
            )
        each = MeshConfig(config.recipe, process_group)

        def configure(others: Sequence[Mapping[str, object]]) -> ActorConfig:
            recipe = capture((Leader, (each, others, grace), {}))
            return config._replace(spec=_as_mesh(config.spec, size), recipe=recipe)

        handle = handle_of_new(backend.spawn_mesh(configure, options, size, strategy), options)
        return cast(Mesh[A], handle)


def _as_mesh(spec: ActorSpec, size: int) -> ActorSpec:
    methods = {name: _on_mesh(method) for name, method in spec.methods.items()}
    return dataclasses.replace(spec, methods=methods, ranks=size)


def _on_mesh(method: MethodSpec) -> MethodSpec:
    if not (method.streams or method.batching):
        return method
    kind, advice = ("a stream", "Make one call for each step") if method.streams else ("a batch", "Pass it a list")
    refusal = f"is {kind} method, which a mesh cannot run, as its ranks take whole calls one at a time. {advice}."
    return dataclasses.replace(method, counts=range(0), refusal=refusal)


def mesh(
    cls: Launcher[P, A] | Callable[P, A],
    size: int,
    *,
    process_group: str | None = None,
    strategy: str = "PACK",
    grace: float = 10,
) -> MeshLauncher[P, A]:
    """Describe `size` actors that run every call together, in one order. `.remote(...)` starts them, all or none.

    A call gives the list of their results. With a `process_group`, "gloo" or "nccl", each rank has joined
    `torch.distributed` before its `__init__`. If a rank dies, or others are still in a call `grace` seconds after one
    has raised, all are killed, and restart together if `max_restarts` allows.
    """
    actor = cast(Any, cls).options() if isinstance(cls, type) and issubclass(cls, Actor) else cls
    if not isinstance(actor, Launcher):
        raise TypeError(f"mesh takes a class derived from asyncdag.Actor, or its .options(...), not {cls!r}.")
    check_count("A mesh's size", size)
    if process_group is not None and process_group not in groups.KINDS:
        raise ValueError(f"process_group must be 'gloo', 'nccl' or None, not {process_group!r}.")
    if process_group is not None and not actor._options.get("runtime_env"):  # which may bring torch
        groups.check_torch()
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}.")
    if not isinstance(grace, int | float) or not 0 <= grace < math.inf:
        raise ValueError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
    return MeshLauncher(actor, size, process_group, strategy, grace)
