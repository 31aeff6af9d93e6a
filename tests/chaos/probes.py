"""Ways to harm an actor and to look inside it. They go through Ray, so they need no link and make none."""

import asyncio
import collections
import gc
import os

import psutil

import asyncdag
from asyncdag._actor.loops import Host
from asyncdag._actor.sites import Share
from asyncdag._caller.deployments.attempts import PENDING
from asyncdag._caller.deployments.deployments import Wiring
from asyncdag._caller.executions import scopes
from asyncdag._codec import values as codec
from asyncdag._state.clients import Client
from asyncdag._state.servers import Server
from asyncdag._transport import service
from asyncdag._transport.hubs import all_hubs


def state_actor(owner=service.PROCESS):
    return asyncdag.get_actor(f"asyncdag-state-{owner}", "asyncdag")


async def inside(actor, function, *args):
    """Run a coroutine function in an actor's process, waiting for it to restart. `None` is this process."""
    if actor is None:
        return await function(*args)

    async def call(runtime, payload):
        function, args = codec.restore(payload)
        return await function(*args)

    return await actor._target.ref.ask(call, codec.capture((function, args)), patient=True)


async def pid():
    return os.getpid()


async def kill_9(actor):
    """Kill an actor's process, and return once it has ended."""
    process = psutil.Process(await inside(actor, pid))
    process.kill()
    await eventually(lambda: has_ended(process))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def eventually(condition, seconds=30):
    """Wait for something that no event announces."""
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.01)


async def cut_links(choice=None):
    """Cut this process's links: all of them, or the one that `choice` picks. Tell how many."""
    links = [link for hub in all_hubs() for link in hub.links()]
    if choice is not None and links:
        links = [links[choice % len(links)]]
    for link in links:
        link.pipe.cut()
    return len(links)


async def holdings():
    """Count what this process holds for executions, graphs and scopes. What it has none of is left out."""
    held = collections.Counter({"open scopes": len(scopes.live)})
    if owner := scopes.Hooks.watcher:
        held["journals"] = len(owner.journal.scopes)
        held["watched scopes"] = len(owner.used)
    for hub in all_hubs():
        for port in list(hub.ports.values()):
            if isinstance(port, Host):
                held["calls"] += port.active
                held["graphs"] += len(port.shares)
                held["kept outputs"] += sum(len(a.executions) for a in list(port.keeper._accounts.values()))
            elif isinstance(port, Client):
                held["state calls"] += len(port._pending)
            elif isinstance(port, Server):
                held["scopes"] += len({*port._scopes, *port._open, *port._ledgers, *port._inquiries})
                held["state calls"] += sum(map(len, list(port._unanswered.values()))) + len(port._unstored)
    return dict(+held)


async def whereabouts():
    """Say what this process is waiting for, to explain a hang."""
    lines = []
    for hub in all_hubs():
        for port in list(hub.ports.values()):
            if isinstance(port, Wiring):
                lines += [
                    f"{port.plan.name}, run {a.run}: has {[v is not PENDING for v in a.values]}"
                    f", skipped={a.skipped}, concluded={a.concluded}, faulty={port.is_faulty}"
                    for a in list(port.attempts.values())
                ]
            elif isinstance(port, Share):
                for stage in port.stages:
                    lines += [f"{stage.name}, run {run}: {c.waiting!r}" for run, c in list(stage.calls.items())]
                    lines += [f"{stage.name}, run {run}: its inputs" for run in list(stage.joins)]
            elif isinstance(port, Client):
                lines += [f"state call {pending.fields[:3]}" for pending in list(port._pending.values())]
            elif isinstance(port, Server):
                requests = [request for some in list(port._unanswered.values()) for request in list(some.values())]
                lines += [f"{request.what} {request.key}, over={request.over}" for request in requests]
    return lines


async def resources():
    """Count the tasks of this process's loops, and its descriptors other than Ray's own TCP connections."""
    gc.collect()
    process = psutil.Process()
    return {
        "tasks": sum(len(asyncio.all_tasks(loop)) for loop in {service.loop(), *(hub.loop for hub in all_hubs())}),
        "descriptors": process.num_fds() - len(process.net_connections("tcp")),
    }
