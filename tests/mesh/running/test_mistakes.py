import sys

import pytest
from support import Worker

import asyncdag
from asyncdag import scatter

from .actors import Rank


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        ((Rank, 0), {}, ValueError, "size must be at least 1, not 0"),
        ((Rank, 2.0), {}, TypeError, "size must be a whole number"),
        ((dict, 2), {}, TypeError, "derived from asyncdag.Actor"),
        ((Worker, 2), {}, ValueError, "Worker has concurrency groups"),
        ((Rank, 2), {"process_group": "mpy"}, ValueError, "'gloo', 'nccl' or None, not 'mpy'"),
        ((Rank, 2), {"strategy": "TIGHT"}, ValueError, "one of PACK, .* not 'TIGHT'"),
        ((Rank, 2), {"grace": -1}, ValueError, "grace must be a number of seconds"),
        ((Rank.options(scheduling_strategy="SPREAD"), 2), {}, ValueError, "takes no scheduling_strategy"),
        ((Rank.options(placement_group_bundle_index=0), 2), {}, ValueError, "takes no placement_group_bundle_index"),
        ((Rank.options(runtime_env={"env_vars": {}}, num_gpus=0.5), 2), {"process_group": "nccl"}, ValueError, "whole"),
        ((Rank.options(runtime_env={"env_vars": {}}), 2), {"process_group": "nccl"}, ValueError, "num_gpus=1"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(arguments, options, error, text):
    with pytest.raises(error, match=text):
        asyncdag.mesh(*arguments, **options)


def test_a_process_group_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        asyncdag.mesh(Rank, 2, process_group="gloo").remote()


def test_the_local_backend_has_no_process_groups(backend):
    if backend != "local":
        pytest.skip("is about the local backend")
    with pytest.raises(ValueError, match="the local backend has only one"):
        asyncdag.mesh(Rank.options(runtime_env={"env_vars": {}}), 2, process_group="gloo").remote()


async def test_a_scatter_of_the_wrong_length_starts_no_rank(three, key):
    with pytest.raises(ValueError, match=r"Rank\.record runs on 3 ranks, but scatter was given 4 values"):
        await three.record(key, scatter([1, 2, 3, 4]))
    assert await three.log(key) == [[], [], []]


@pytest.mark.parametrize("values", [5, {1, 2, 3}, iter([1, 2, 3])], ids=lambda values: type(values).__name__)
def test_scatter_takes_a_sequence(values):
    with pytest.raises(TypeError, match="a sequence with a value for each rank"):
        scatter(values)


async def test_other_mistakes_with_scatter(three):
    with pytest.raises(ValueError, match=r"takes values\[rank\], but Rank\.echo was given none at 0"):
        await three.echo(scatter({"a": 1, "b": 2, "c": 3}))
    with pytest.raises(TypeError, match="another scatter"):
        scatter(scatter([1]))
    with pytest.raises(TypeError, match="__init__ takes no scatter"):
        asyncdag.mesh(Rank, 2).remote(scatter("ab"))


async def test_scatter_is_refused_outside_a_mesh(witness, key):
    async def awaiting():
        return witness.record.bind(key, scatter([1]))

    text = "can only be given to a method of a mesh"
    with pytest.raises(asyncdag.Error, match=text):
        await witness.record(key, scatter([1]))
    with pytest.raises(asyncdag.CompileError, match=text):
        await asyncdag.compile(lambda x: witness.record.bind(key, scatter(x)))
    for pipeline in (lambda: witness.record.bind(key, [scatter(witness.echo.bind([1]))]), awaiting):
        async with asyncdag.compile(pipeline) as graph:
            with pytest.raises(asyncdag.Error, match=text):
                await graph.execute()
    assert await witness.log(key) == []


async def test_current_mesh_is_refused_outside_a_mesh(witness):
    with pytest.raises(RuntimeError, match="only in a rank of a mesh"):
        asyncdag.current_mesh()
    with pytest.raises(RuntimeError, match="only in a rank of a mesh"):
        await witness.apply(asyncdag.current_mesh)


async def test_streams_batches_and_groups_are_refused(three, witness):
    with pytest.raises(TypeError, match=r"Rank\.count is a stream method, which a mesh cannot run"):
        three.count()
    with pytest.raises(asyncdag.CompileError, match=r"Rank\.batched is a batch method, which a mesh cannot run"):
        await asyncdag.compile(lambda: three.batched.bind(1))
    with pytest.raises(asyncdag.CompileError, match=r"cannot read the stream.*runs on a mesh"):
        await asyncdag.compile(lambda: three.echo.bind(witness.count.bind("key")))
    with pytest.raises(asyncdag.CompileError, match="a mesh takes one call at a time"):
        three.echo.options(concurrency_group="compute")


async def test_return_is_refused(three):
    def step():
        raise asyncdag.Return(1)

    with pytest.raises(asyncdag.Error, match=r"raised Return on rank \d, but a mesh cannot"):
        await three.apply(step)
    assert await three.echo(1) == [1, 1, 1]


async def test_a_pools_replicas_have_as_many_ranks(three):
    async with asyncdag.mesh(Rank, 1).remote() as one:
        with pytest.raises(ValueError, match="one is a mesh of 3 and one a mesh of 1"):
            asyncdag.pool([three, one])
