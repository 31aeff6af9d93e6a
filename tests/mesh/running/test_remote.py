"""`.remote` on a mesh: references among the arguments, and the order of calls."""

import numpy as np
import pytest
from support import Boom, settle

import asyncdag

from .actors import Rank, rank
from .test_faults import die


async def test_every_rank_gets_the_value_of_a_reference_beside_its_share_of_a_scatter(witness, three, other_three):
    def describe(share, flag, array):
        return share, flag, array.sum()

    flag, ones = witness.echo.remote(False), witness.apply.remote(np.ones, 2**17)
    results = await three.apply.remote(describe, asyncdag.scatter("abc"), flag, array=ones)
    assert results == [(share, False, 2**17) for share in "abc"]
    assert await other_three.echo.remote(three.echo.remote(1)) == [[1, 1, 1]] * 3


async def test_calls_keep_their_order_behind_references_that_are_late_or_fail(witness, three, key):
    three.record.remote(key, witness.hold.remote(key, 0))
    failed = three.record.remote(key, witness.fail.remote())
    for number in range(1, 60):
        three.record.remote(key, number, bytes(2**20) if number % 20 == 1 else None)
    logs = three.log.remote(key)
    await settle(three)
    await witness.open(key)
    assert await logs == [list(range(60))] * 3
    with pytest.raises(Boom):
        await failed


async def test_a_mesh_starts_and_restarts_with_the_values_of_references(witness, key):
    launcher = asyncdag.mesh(Rank.options(max_restarts=1), 2)
    async with launcher.remote(witness.hold.remote(key, np.ones(2**17)), on_init=witness.echo.remote(None)) as mesh:
        for number in range(20):
            mesh.record.remote(key, number)
        await witness.open(key)
        assert await mesh.log.remote(key) == [list(range(20))] * 2
        with pytest.raises(asyncdag.ActorDiedError):
            await mesh.apply(lambda: die() if rank() == 1 else witness.hold(f"{key} never"))
        assert [name.sum() for name in await mesh.attribute("name")] == [2**17] * 2


async def test_a_mesh_that_is_given_a_failed_reference_dies_and_says_why(witness):
    with pytest.raises(asyncdag.ActorDiedError, match="Boom: at the source"):
        await asyncdag.mesh(Rank, 2).remote(witness.fail.remote("at the source")).echo()
