"""The public `mesh` function, and the `MeshLauncher` that checks a mesh's options and starts its rank 0."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast

from .._api.actor import Actor, Launcher, check_count, handle_of_new, identity_of
from .._api.inventory import current_inventory
from .._interfaces import ActorConfig
from .._plan.specs import ActorSpec, MethodSpec
from .._wire.values import capture, is_marked
from . import torch_group
from .leader import Leader
from .ranks import MeshConfig
from .typed_mesh import Mesh

A = TypeVar("A")
P = ParamSpec("P")

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_PLACING = ("placement_group", "placement_group_bundle_index", "fallback_strategy")
"""Ray's placement options that a mesh refuses, because the mesh places its own ranks."""


class MeshLauncher(Generic[P, A]):
    """A description of a mesh, as returned by `mesh`. Call `remote` to start the mesh."""

    def __init__(
        self, actor: Launcher[P, A], size: int, process_group: str | None, strategy: str, grace: float
    ) -> None:
        options, name = actor._options, actor._cls.__name__
        if options.get("concurrency_groups"):
            raise ValueError(
                f"{name} has concurrency groups, but a mesh takes one call at a time. Leave the groups out."
            )
        _check_placing(options, strategy)
        gpus = options.get("num_gpus") or 0
        if process_group == "nccl" and not (gpus >= 1 or (gpus and _reserved_group(options))):
            raise ValueError(
                f"process_group='nccl' needs a different GPU for each rank. Use {name}.options(num_gpus=1), or a "
                "fraction of a GPU in a placement group that has a whole one in each bundle."
            )
        self._actor = actor
        self._shape = size, process_group, strategy, grace

    def options(self, **options: Any) -> MeshLauncher[P, A]:
        """Return a copy of this description with more actor options, such as `name` or `max_restarts`.

        Args:
            **options: As for `Actor.options`. They override the options that were given earlier.

        Raises:
            ValueError: A mesh cannot have one of the options; see `mesh`.
        """
        return MeshLauncher(self._actor.options(**options), *self._shape)

    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> Mesh[A]:
        """Start all the ranks, and return the mesh's handle without waiting for them.

        Ray places all the ranks or none. If the cluster is too full, the mesh waits, and so do its calls.

        Args:
            *args: Positional arguments for every rank's `__init__`.
            **kwargs: Keyword arguments for every rank's `__init__`.

        Returns:
            A handle like an actor's, whose calls run on every rank and give the list of the ranks' results.

        Raises:
            TypeError: An argument holds a `scatter`. Pass the whole list, and index it by `current_mesh().rank`.
            ValueError: The mesh has a `process_group` but the backend is the local one, or the placement group that the
                mesh was given is too small for it.

        Example:
            ```python
            import asyncdag


            class Shard(asyncdag.Actor):
                def __init__(self, names):
                    self.name = names[asyncdag.current_mesh().rank]

                def greet(self):
                    return f"I am {self.name}"


            async with asyncdag.mesh(Shard, 2).remote(["left", "right"]) as shards:
                print(await shards.greet())
            ```

            ```text
            ['I am left', 'I am right']
            ```
        """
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
        spec = _as_mesh(config.spec, size)

        def configure(others: Sequence[Mapping[str, object]]) -> ActorConfig:
            # Rank 0 is a `Leader`. The references among the user's arguments become extra arguments of the `Leader`, so
            # that the backend resolves them.
            fixed = each, others, grace, [*config.references]
            references: dict[int | str, object] = dict(enumerate(config.references.values(), len(fixed)))
            recipe = capture((Leader, (*fixed, *[None] * len(references)), {}))
            return config._replace(spec=spec, recipe=recipe, references=references)

        ref = backend.spawn_mesh(configure, options, size, strategy)
        return cast(Mesh[A], handle_of_new(ref, spec, options, identity_of(config, args, kwargs)))


def _reserved_group(options: Mapping[str, Any]) -> object:
    """Return the user's own placement group, if the options name one."""
    return getattr(options.get("scheduling_strategy"), "placement_group", None)


def _check_placing(options: Mapping[str, Any], strategy: str) -> None:
    advice = "Use strategy=, or scheduling_strategy=PlacementGroupSchedulingStrategy(group) for a group of your own."
    if placing := [option for option in _PLACING if options.get(option) is not None]:
        raise ValueError(f"A mesh takes no {placing[0]} option. {advice}")
    if (place := options.get("scheduling_strategy")) is not None and not hasattr(place, "placement_group"):
        raise ValueError(f"A mesh takes no scheduling_strategy but a placement group's, not {place!r}. {advice}")
    if _reserved_group(options) and strategy != "PACK":
        raise ValueError(
            f"strategy={strategy!r} is for a placement group that the mesh makes, but this mesh was given one. "
            "Pass the strategy to ray.util.placement_group."
        )


def _as_mesh(spec: ActorSpec, size: int) -> ActorSpec:
    methods = {name: _on_mesh(method) for name, method in spec.methods.items()}
    return dataclasses.replace(spec, methods=methods, ranks=size)


def _on_mesh(method: MethodSpec) -> MethodSpec:
    """Return a method's description as a mesh has it: stream and batch methods refuse every call."""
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
    """Describe a group of actors that run every call together, as the ranks of one model.

    Call `.remote(*args, **kwargs)` on the result to start the ranks. That gives a handle like an actor's, which can be
    named, passed on, stopped, killed, and put in a pool with meshes of the same size. `handle[Trainer.step]` is the
    same as `handle.step`, with a more exact static type.

    A call or a node runs on every rank, and gives the list of the ranks' results. Every rank gets a copy of each
    argument, except where `scatter` gives each rank its own. Calls from all callers run one at a time, in the same
    order on every rank, and a method may block. Cancelling a call that is still queued removes it, but cancelling a
    call that has started only discards its result. Streams, batches, concurrency groups and `Return` are refused.

    If a rank raises, the call raises that exception at once, with a note that names the rank. If a rank dies, or other
    ranks are still in the call `grace` seconds after one has raised, all the ranks are killed. They restart together,
    from `__init__`, if `max_restarts` allows. A call that was running when a rank died raises `ActorDiedError`.

    On Ray, each rank has torchrun's environment variables, such as `RANK` and `WORLD_SIZE`, before its `__init__` runs.

    Args:
        cls: An actor class, or the result of its `.options(...)`. Resources are for each rank, whereas `name`,
            `lifetime` and `max_restarts` are for the whole mesh.
        size: The number of ranks.
        process_group: With `"gloo"` or `"nccl"`, each rank has joined `torch.distributed` before its `__init__` runs.
            `"nccl"` needs a different GPU for each rank. With `None`, torch is not imported.
        strategy: The strategy of the Ray placement group that the mesh makes: `"PACK"`, `"SPREAD"`, `"STRICT_PACK"` or
            `"STRICT_SPREAD"`. If the class's `scheduling_strategy` option names a placement group, the ranks go in that
            group instead, and `strategy` must be left at its default.
        grace: How many seconds the other ranks have to leave a call, once one rank has raised.

    Returns:
        A `MeshLauncher`, with the methods `remote` and `options`.

    Raises:
        TypeError: `cls` is not an actor class or the result of its `.options(...)`.
        ValueError: An argument is invalid, the class has concurrency groups or a placement option other than a
            placement group's `scheduling_strategy`, or `"nccl"` was asked for without a GPU for each rank.
        ModuleNotFoundError: There is a `process_group`, but torch is not installed, and the class has no `runtime_env`
            that could provide it.

    Example:
        ```python
        import asyncdag


        class Shard(asyncdag.Actor):
            def total(self, numbers, scale):
                return sum(numbers) * scale


        async with asyncdag.mesh(Shard, 2).remote() as shards:
            print(await shards.total([1, 2], scale=10))
            print(await shards.total(asyncdag.scatter([[1, 2], [3, 4]]), scale=10))
        ```

        ```text
        [30, 30]
        [30, 70]
        ```
    """
    actor = cast(Any, cls).options() if isinstance(cls, type) and issubclass(cls, Actor) else cls
    if not isinstance(actor, Launcher):
        raise TypeError(f"mesh takes a class derived from asyncdag.Actor, or its .options(...), not {cls!r}.")
    check_count("A mesh's size", size)
    if process_group is not None and process_group not in torch_group.KINDS:
        raise ValueError(f"process_group must be 'gloo', 'nccl' or None, not {process_group!r}.")
    # A `runtime_env` may install torch for the ranks, even if this process does not have it.
    if process_group is not None and not actor._options.get("runtime_env"):
        torch_group.check_torch()
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}.")
    if not isinstance(grace, int | float) or not 0 <= grace < math.inf:
        raise ValueError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
    return MeshLauncher(actor, size, process_group, strategy, grace)
