"""A class that is ported from Ray must not lose its settings silently."""

import pytest
import ray

import asyncdag
from asyncdag._plan.specs import describe_class


def describe(cls):
    return describe_class(cls, {None: 1, "io": 1}, restarts=False)


@pytest.mark.parametrize(
    ("option", "value"),
    [("concurrency_group", "io"), ("num_returns", 2), ("max_task_retries", 3), ("retry_exceptions", True)],
)
def test_an_option_of_ray_method_is_refused_by_name(option, value):
    class Ported(asyncdag.Actor):
        @ray.method(**{option: value})
        async def write(self):
            pass

    with pytest.raises(TypeError, match=rf"Ported.write has @ray.method\({option}={value!r}\)"):
        describe(Ported)


def test_a_class_for_both_libraries_may_name_the_same_group_twice():
    class Shared(asyncdag.Actor):
        @asyncdag.method(concurrency_group="io")
        @ray.method(concurrency_group="io")
        async def write(self):
            pass

    assert describe(Shared).methods["write"].group == "io"


def test_rays_shutdown_hook_is_refused():
    class Ported(asyncdag.Actor):
        def __ray_shutdown__(self):
            pass

    with pytest.raises(TypeError, match="Move its code to `lifespan`"):
        describe(Ported)
