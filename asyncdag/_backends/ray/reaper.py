"""A standalone program that waits for a raylet to exit, and then kills the raylet's agent processes.

The agents would otherwise outlive the raylet by a minute. `embedded.py` runs this file by its path, with `python -IS`,
so it can import only the standard library and, from the folder that it is given, psutil.
"""

import contextlib
import sys
import time

_POLL_SECONDS = 0.1
"""Waiting on a pidfd would avoid polling, but conda-forge's Pythons and some sandboxes do not support pidfds."""


def main(psutil_folder: str, raylet_pid: str, *agent_pids: str) -> None:
    sys.path.append(psutil_folder)
    import psutil

    agents = []  # Create the `Process` objects at once, so that psutil can detect if a process id is later reused.
    for pid in agent_pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            agents.append(psutil.Process(int(pid)))
    with contextlib.suppress(psutil.NoSuchProcess):
        raylet = psutil.Process(int(raylet_pid))
        # Poll instead of calling `wait`, which would never return in a container without an init process: there an
        # orphan stays a zombie.
        while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
