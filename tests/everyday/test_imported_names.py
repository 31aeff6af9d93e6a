"""What a class that goes by value has imported, the actor imports for itself. This module goes by value too."""

import dataclasses
import importlib
import os
import random as random_module
import sys
import types
from dataclasses import MISSING
from os import environ as variables
from random import getrandbits, random

import numpy as np
import pytest
import ray
from numpy.random import random as numpy_random
from support import Worker

import asyncdag

ALIAS = MISSING
DEFAULTS = {"limit": [MISSING]}


def has_own_environment():
    return variables is os.environ


async def test_two_calls_draw_different_numbers_however_the_function_was_reached(worker):
    draw = random_module.random

    @dataclasses.dataclass
    class Sample:
        noise: float = dataclasses.field(default_factory=random)

    for function in [
        lambda: random(),
        lambda: getrandbits(64),
        lambda: numpy_random(),
        lambda: draw(),
        lambda draw=np.random.standard_normal: draw(),
        lambda: Sample().noise,
        random,
        numpy_random,
    ]:
        assert await worker.apply(function) != await worker.apply(function)


async def test_a_generator_of_ones_own_is_copied_with_its_state(worker):
    draw = random_module.Random(1).random
    assert await worker.apply(lambda: draw()) == await worker.apply(draw) == random_module.Random(1).random()


async def test_a_global_and_a_closure_variable_are_imported(on_ray, worker):
    from sys import modules

    assert await worker.apply(has_own_environment)
    assert await worker.apply(lambda: modules is sys.modules)


async def test_an_imported_object_is_one_object_under_all_of_its_names(worker):
    class Query:
        limit = MISSING

        def compare(self, first=MISSING, *, second=MISSING):
            return [one is MISSING for one in (first, second, self.limit, ALIAS, *DEFAULTS["limit"])]

    for compare in (Query.compare, lambda query: query.compare()):
        assert await worker.apply(compare, Query()) == [True] * 5
    assert await worker.apply(lambda one=MISSING: one is ALIAS is MISSING is dataclasses.MISSING)


async def test_an_imported_object_that_is_passed_is_copied(on_ray, worker, key, monkeypatch):
    from os import environ

    def look(given):
        return lambda: key in given

    monkeypatch.setenv(key, "set")
    assert await worker.apply(lambda given: (key in given, key in environ), environ) == (True, False)
    assert await worker.apply(look(environ))


async def test_a_name_that_is_rebound_and_restored_reaches_an_actor_that_has_the_class(worker, monkeypatch):
    class Probe:
        def look(self):
            return "own" if variables is os.environ else variables

    for _ in range(2):
        assert await worker.apply(Probe.look, Probe()) == "own"
        assert await worker.apply(lambda probe: probe.look(), Probe()) == "own"
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules[__name__], "variables", {"made": "here"})
            assert await worker.apply(lambda probe: probe.look(), Probe()) == {"made": "here"}


async def test_a_name_stays_imported_when_an_actor_sends_the_class_on(worker):
    class Probe:
        def look(self):
            return has_own_environment()

    async with Worker.remote() as other:

        def pipeline(probe, function):
            sent_on = other.apply.bind(lambda probe: probe.look(), worker.echo.bind(probe))
            return sent_on, other.apply.bind(worker.echo.bind(function))

        async with asyncdag.compile(pipeline) as graph:
            assert await graph.execute(Probe(), has_own_environment) == (True, True)


async def test_using_an_imported_object_is_no_change_to_the_class(on_ray, worker, key, monkeypatch):
    from asyncdag._backends.ray import class_registry, pickler

    class Die:
        def roll(self):
            return random(), numpy_random(), key in variables

    monkeypatch.setattr(class_registry, "_IDLE_SECONDS", 600)
    for _ in range(2):  # Pickling its first instance gives a class an attribute.
        await worker.echo(Die())
    monkeypatch.delattr(pickler, "_DefinitionPickler")
    monkeypatch.setenv(key, "set")
    assert Die().roll()[2]
    assert not (await worker.apply(lambda die: die.roll(), Die()))[2]


async def test_a_name_from_a_module_that_workers_lack_is_copied(worker, tmp_path, monkeypatch):
    (tmp_path / "table_only_here.py").write_text("TABLE = [1]\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "table_only_here", importlib.import_module("table_only_here"))
    monkeypatch.setitem(sys.modules, "made_up", types.ModuleType("made_up"))
    sys.modules["made_up"].ROWS = [2]
    from made_up import ROWS
    from table_only_here import TABLE

    assert await worker.apply(lambda: TABLE + ROWS) == [1, 2]


async def test_a_name_that_only_the_senders_module_has_says_what_to_do(on_ray, worker, monkeypatch):
    monkeypatch.setattr(dataclasses, "LOADED", [1], raising=False)
    from dataclasses import LOADED

    with pytest.raises(asyncdag.Error, match=r"from dataclasses import LOADED.*pass the object as an argument"):
        await worker.apply(lambda: LOADED)


async def test_a_module_of_its_own_class_is_imported(worker):
    torch = pytest.importorskip("torch")
    from torch.backends import cudnn

    class Tuner:
        def look(self):
            return torch.backends.cudnn.enabled, cudnn is sys.modules["torch.backends.cudnn"]

    assert await worker.apply(Tuner.look, Tuner()) == (True, True)


async def test_an_extension_class_is_imported(worker, tmp_path):
    pytest.importorskip("safetensors")
    from safetensors import safe_open
    from safetensors.numpy import save_file

    save_file({"weights": np.ones(2)}, path := tmp_path / "model.safetensors")

    def names(opener):
        with opener(path, "np") as file:
            return list(file.keys())

    assert await worker.apply(lambda: names(safe_open)) == await worker.apply(names, safe_open) == ["weights"]


async def test_an_imported_handle_or_reference_is_the_senders(on_ray, worker, monkeypatch):
    import ray

    monkeypatch.setattr(dataclasses, "SERVICE", asyncdag.pool([worker]), raising=False)
    monkeypatch.setattr(dataclasses, "ACTOR", worker, raising=False)
    monkeypatch.setattr(dataclasses, "REFERENCE", ray.put(3), raising=False)
    from dataclasses import ACTOR, REFERENCE, SERVICE

    async def use():
        return await SERVICE.echo(1), await ACTOR.echo(2), await REFERENCE

    assert await worker.apply(use) == (1, 2, 3)


async def test_a_value_that_ray_has_pickled_does_not_overwrite_the_actors_class(backend):
    if backend != "ray":
        pytest.skip("is about Ray's own pickler")

    class Sampler:
        draws, scale = 0, 1

        def draw(self):
            type(self).draws += 1
            return self.draws, self.scale, random()

    async with Worker.remote() as worker:
        draws = [await worker.apply(Sampler.draw, Sampler())]
        Sampler.scale = 2
        stored = ray.put(Sampler())
        draws += [await worker.apply.remote(lambda sampler: sampler.draw(), stored) for _ in range(2)]
        draws.append(await worker.apply(lambda sampler: sampler.draw(), Sampler()))
    counts, scales, numbers = zip(*draws, strict=True)
    assert (counts, scales, len(set(numbers))) == ((1, 2, 3, 4), (1, 2, 2, 2), 4)
    method = Sampler.draw
    assert type(await stored) is Sampler and Sampler.draw is method
