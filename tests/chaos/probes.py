"""Ways to harm an actor and to look inside it. They go through Ray, so they need no link and make none."""

import asyncio
import collections
import concurrent.futures
import contextlib
import gc
import os
import signal
import time

import psutil

import asyncdag
from asyncdag import _parts
from asyncdag._engine.deployments.attempt import PENDING
from asyncdag._engine.deployments.deployment import Deployment
from asyncdag._engine.scopes import Scopes
from asyncdag._interfaces import Gone
from asyncdag._state.client import Client
from asyncdag._state.server import StateServer
from asyncdag._state.state_service import StateService
from asyncdag._transport import service
from asyncdag._transport.hub import Hubs
from asyncdag._transport.shm.segments import Segments
from asyncdag._wire import values as codec
from asyncdag._worker.actor_loop import ActorLoop
from asyncdag._worker.actor_process import locate
from asyncdag._worker.partition_runner import PartitionRunner


def part(kind):
    # Through its module: these functions may reach an actor by value, with a copy of each global that they name.
    return _parts.parts[kind]


def all_hubs():
    return part(Hubs).all()


def all_ports():
    return [port for hub in all_hubs() for port in list(hub.ports.values())]


def journal_owner():
    """Return what keeps the journal of this process's state actor, or `None` if it has not started one."""
    return part(StateService).owner


def state_actor(owner=service.PROCESS):
    return asyncdag.get_actor(f"asyncdag-state-{owner}", "asyncdag")


async def inside(actor, function, *args):
    """Run a coroutine function in an actor's process, waiting for it to restart. `None` is this process."""
    if actor is None:
        return await function(*args)

    async def call(process, payload):
        function, args = codec.restore(payload)
        return await function(*args)

    return await actor._target.ref.ask(call, codec.capture((function, args)), patient=True)


async def inside_rank(mesh, rank, function, *args):
    """The same in one rank of a mesh, once that has started. Give `None` if it dies meanwhile."""

    async def call(process, rank, payload):
        if rank:
            return await process.rank.others[rank - 1].ask(call, 0, payload)
        function, args = codec.restore(payload)
        return await function(*args)

    ref = mesh._target.ref
    while (await ref.ask(locate, patient=True))[0] is None:
        await asyncio.sleep(0.01)
    with contextlib.suppress(Gone):
        return await ref.ask(call, rank, codec.capture((function, args)))


async def die():
    os.kill(os.getpid(), signal.SIGKILL)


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


async def block_loop(choice, seconds):
    """Block the one of this process's loops that `choice` picks, and return once that has begun."""

    def block():
        began.set_result(None)
        time.sleep(seconds)

    loops = [hub.loop for hub in all_hubs() if hub.loop is not service.loop()]
    began = concurrent.futures.Future()
    service.post(loops[choice % len(loops)], block)
    await service.wait(began)


async def holdings():
    """Count what this process holds for executions, graphs and scopes. What it has none of is left out."""
    held = collections.Counter({"open scopes": len(part(Scopes).broken), "watched scopes": len(part(Scopes).watched)})
    if owner := journal_owner():
        held["journals"] = len(owner.journal.scopes)
    for port in all_ports():
        if isinstance(port, ActorLoop):
            held["calls"] += port.resources.active
            held["graphs"] += len(port.partitions)
            held["cached outputs"] += len(port.cache)
            held["held values"] += sum(map(len, list(port.held_values.values())))
        elif isinstance(port, Client):
            held["state calls"] += len(port._pending)
        elif isinstance(port, StateServer):
            registry = port._registry
            held["scopes"] += len({*port._scopes, *registry.open, *registry._ledgers, *registry._inquiries})
            held["state calls"] += sum(map(len, list(port._unanswered.values()))) + len(port._commits.unstored)
    return dict(+held)


async def whereabouts():
    """Say what this process is waiting for, to explain a hang."""
    lines = []
    for port in all_ports():
        if isinstance(port, Deployment):
            name = f"{port._program.plan.name} (retired={port.retired}, damaged={port.damaged})"
            lines += [
                f"{name}, attempt {a.id}: has {[v is not PENDING for v in a.values]}"
                f", skipped={a.skipped}, concluded={a.concluded}"
                for a in list(port.attempts.by_id.values())
            ]
            lines += [
                f"{name}, attempt {a.id}: its route, ready={a.route.ready}, unconfirmed={len(a.route.unconfirmed)}"
                for a in port.caller.queue.attempts()
                if port.owns(a.route)
            ]
        elif isinstance(port, PartitionRunner):
            for runner in list(port.runners.values()):
                lines += [f"{runner.node.name}, attempt {id}: {c.waiting!r}" for id, c in list(runner.calls.items())]
                lines += [f"{runner.node.name}, attempt {id}: its inputs" for id in list(runner.joins)]
        elif isinstance(port, Client):
            calls = [pending.message for pending in list(port._pending.values())]
            lines += [f"state call {call.name}.{call.method}, in scope {call.scope}" for call in calls]
        elif isinstance(port, StateServer):
            requests = [request for some in list(port._unanswered.values()) for request in list(some.values())]
            lines += [f"{request.what} {request.key}, over={request.over}" for request in requests]
    return lines


async def resources():
    """Count the tasks of this process's loops, and its descriptors, but for Ray's TCP and the segments' allowance."""
    gc.collect()
    process = psutil.Process()
    return {
        "tasks": sum(len(asyncio.all_tasks(loop)) for loop in {service.loop(), *(hub.loop for hub in all_hubs())}),
        "descriptors": process.num_fds() - len(process.net_connections("tcp")) - len(part(Segments)._open),
    }
