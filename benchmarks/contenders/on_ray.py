"""What the contenders that run on Ray share."""

import os

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from benchmarks.contenders import Base


class OnRay(Base):
    async def start(self) -> None:
        # RAY_ADDRESS names the runner's cluster, whose workers have an environment of their own.
        form = {name: os.environ[name] for name in ["ASYNCDAG_INTERPRETED"] if name in os.environ}
        ray.init(runtime_env={"env_vars": form} if form else None)

    async def stop(self) -> None:
        ray.shutdown()


def placed(far: bool = False) -> dict[str, object]:
    """Actor options for the caller's Ray node, or for the other one."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node["NodeID"] for node in ray.nodes() if (node["NodeID"] != here) == far)
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
