"""DBOS, with its defaults. Its steps run in the caller's own process, where asyncdag's are calls to a Ray actor."""

import asyncio
import concurrent.futures

from dbos import DBOS, SetWorkflowID

from benchmarks.contenders import Base
from benchmarks.stores import STEPS, new_store, time_runs


@DBOS.step()
async def add(x):
    return x + 1


@DBOS.workflow()
async def pipeline(x):
    for _ in range(STEPS):
        x = await add(x)
    return x


class Dbos(Base):
    async def runs(self, kind, callers):
        async def run(id, x):
            with SetWorkflowID(id):
                return await pipeline(x)

        with new_store(kind) as location:
            url = f"sqlite:///{location}" if kind == "sqlite" else location
            url = url.replace("@/", "@localhost/")  # DBOS wants a host here, but the socket in `?host=` overrides it.
            DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "WARNING"})
            DBOS.launch()
            try:
                return await time_runs(run, callers)
            finally:
                DBOS.destroy()
                # DBOS has made its own pool of threads the loop's default, and has now shut it down.
                asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor())
