"""The errors for what keyed actors cannot do."""

import pytest

import asyncdag

from .actors import Cell


class NeedsArguments(asyncdag.Actor):
    def __init__(self, size):
        pass


class Grouped(asyncdag.Actor, concurrency_groups={"gpu": 1}):
    pass


class Batched(asyncdag.Actor):
    @asyncdag.batch(max_size=2, max_wait=0)
    async def double(self, numbers):
        return numbers


class Named(asyncdag.Actor, name="one"):
    pass


class Placed(asyncdag.Actor, scheduling_strategy="SPREAD"):
    pass


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (dict, {}, TypeError, "subclass of asyncdag.Actor"),
        (NeedsArguments, {}, TypeError, "called without arguments"),
        (Grouped, {}, TypeError, "no concurrency groups"),
        (Batched, {}, TypeError, "double cannot be a batch method"),
        (Named, {}, TypeError, r"Use keyed\(name="),
        (Placed, {}, TypeError, "stay on the file's machine"),
        (Cell, {"hosts": 0}, ValueError, "hosts must be at least 1"),
        (Cell, {"idle": -1}, ValueError, "idle must be"),
        (Cell, {"name": "a\0"}, ValueError, "name must be"),
        (Cell, {"store": "shop.db"}, TypeError, "takes an open store"),
    ],
)
async def test_keyed_refuses(on_file, cls, options, error, message):
    with pytest.raises(error, match=message):
        asyncdag.keyed(cls, **{"store": on_file, **options})


async def test_a_host_that_cannot_start_fails_keyed(on_file):
    class Unknown(Cell, num_tpus=1):
        pass

    with pytest.raises(ValueError, match="'num_tpus' is not an option"):
        await asyncdag.keyed(Unknown, store=on_file)


async def test_a_name_that_is_running_with_another_class_is_refused(quick, on_file):
    class Other(asyncdag.Actor):
        pass

    with pytest.raises(ValueError, match="running with another class"):
        await asyncdag.keyed(Other, store=on_file, name="Cell")
    assert await quick["a"].add(1) == 1


async def test_keys_and_uses_of_the_wrong_kind_are_refused(quick):
    for wrong, error, message in [
        (lambda: quick[[1]], TypeError, "A list cannot be a key"),
        (lambda: quick["a", object()], TypeError, "cannot be a key"),
        (lambda: quick[None], TypeError, "None cannot be the key"),
        (lambda: quick["x" * 1000], ValueError, "the limit is 1,000"),
        (lambda: list(quick), TypeError, "not iterable"),
        (lambda: quick["a"].missing, AttributeError, "has no method 'missing'"),
        (lambda: quick["a"].add(), TypeError, "missing a required argument"),
        (lambda: quick["a"].add.remote(1), TypeError, "has no .remote"),
        (lambda: quick["a"].add.broadcast(1), TypeError, "has no replicas"),
        (lambda: quick["a"].add.options(spread=True), TypeError, "'spread' is not an option"),
        (lambda: asyncdag.kill(quick["a"]), TypeError, "takes handles of asyncdag actors"),
    ]:
        with pytest.raises(error, match=message):
            wrong()
    with pytest.raises(ValueError, match="at least 1"):
        await quick.resize(0)


async def test_graphs_that_a_keyed_actor_cannot_be_in_are_refused(quick, worker):
    for function, options, message in [
        (lambda key: quick[key].add(1), {}, "Use .bind"),
        (lambda: quick["a"].add.bind(worker.count.bind("k")), {}, "or a keyed actor. Reduce the stream"),
        (lambda: quick["a"].add.bind(1), {"concurrency_group": "gpu"}, "may lack the concurrency group"),
        (lambda: quick["a"].add_each.bind([]), {"sequential": True}, "is a stream"),
    ]:
        with pytest.raises(asyncdag.CompileError, match=message):
            asyncdag.compile(function, **options)
    async with asyncdag.compile(lambda key: quick[key].add.bind(1)) as graph:
        with pytest.raises(TypeError, match="A list cannot be a key"):
            await graph.execute([])
