"""What the contenders that run on Ray share."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from benchmarks.contenders import Base


class OnRay(Base):
    async def start(self) -> None:
        ray.init()  # RAY_ADDRESS names the runner's cluster.

    async def stop(self) -> None:
        ray.shutdown()


def placed(far: bool = False) -> dict[str, object]:
    """Actor options for the caller's Ray node, or for the other one."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node["NodeID"] for node in ray.nodes() if (node["NodeID"] != here) == far)
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
