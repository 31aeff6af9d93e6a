"""Refuses an actor class that still has settings which only a plain Ray actor honours.

A class that is ported from Ray may keep `@ray.method` or `__ray_shutdown__`. Ray never sees the class, so those would
have no effect: calls would escape their group's limit, or a clean-up would not run.
"""

from __future__ import annotations

from .callables import static_attribute

_USE_RETRIES = "Give the graph retries instead, with compile(retries=..., retry_on=...)."
_ADVICE = {
    "concurrency_group": "Use @asyncdag.method(concurrency_group=...) instead.",
    "num_returns": "Remove it. A method has one result, and a graph can index that result.",
    "max_task_retries": _USE_RETRIES,
    "retry_exceptions": _USE_RETRIES,
}


def refuse_ray_shutdown(cls: type) -> None:
    if hasattr(cls, "__ray_shutdown__"):
        raise TypeError(
            f"{cls.__name__} defines __ray_shutdown__, which an asyncdag.Actor does not run. "
            "Move its code to `lifespan`, after the `yield`."
        )


def refuse_ray_method(label: str, layers: list[object], group: str | None) -> None:
    """Raise `TypeError` if `@ray.method` asks for anything but the `group` that the method has anyway."""
    for layer in layers:
        for option, advice in _ADVICE.items():
            value = static_attribute(layer, f"__ray_{option}__")
            if value is not None and (option, value) != ("concurrency_group", group):
                raise TypeError(
                    f"{label} has @ray.method({option}={value!r}), which does not apply to an asyncdag.Actor. {advice}"
                )
