"""A program that waits for a raylet to end and then ends its agents, which would outlive it by a minute."""

import contextlib
import sys
import time

_POLL_SECONDS = 0.1  # a pidfd could be waited on, but conda-forge's Pythons and some sandboxes have none


def main(psutil_folder: str, raylet_pid: str, *agent_pids: str) -> None:
    sys.path.append(psutil_folder)
    import psutil

    agents = []  # made now, so that psutil will know them from later processes with the same ids
    for pid in agent_pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            agents.append(psutil.Process(int(pid)))
    with contextlib.suppress(psutil.NoSuchProcess):
        raylet = psutil.Process(int(raylet_pid))
        # In a container without an init, an orphan stays a zombie, and `wait` would never return.
        while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
