"""An autoscaler takes its replicas off a node that Ray is draining."""

import asyncio

import pytest
import ray
from ray._raylet import GcsClient
from ray.core.generated import autoscaler_pb2
from support import Worker, start

import asyncdag

from .nodes import add_node, on


@pytest.mark.parametrize("maximum", [1, 2])
async def test_a_replica_on_a_draining_node_is_replaced_and_no_call_fails(cluster, maximum):
    name = f"doomed{maximum}"
    node = add_node(cluster, name)
    old = on(name).remote("old")
    pool = asyncdag.pool([old])
    replicas, sizes = asyncdag.replicas(pool), set()

    async def call_until_replaced():
        while await pool.whoami() == "old" or old in list(replicas):
            sizes.add(len(replicas))
            await asyncio.sleep(0.005)

    try:
        async with replicas.autoscale(lambda: on("head", Worker).remote("new"), maximum=maximum, target_in_flight=10):
            assert await pool.whoami() == "old"
            calls = start(call_until_replaced())
            reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
            gcs = GcsClient(address=ray.get_runtime_context().gcs_address)
            assert gcs.drain_node(node.node_id, reason, "a test", 2**62)[0]
            await calls
        assert max(sizes) == maximum and await pool.whoami.broadcast() == ["new"]
    finally:
        await asyncdag.stop(pool)
        cluster.remove_node(node)
