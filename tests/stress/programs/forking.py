"""Forks in several ways while it has an actor, a graph and a remote object, and uses them after each child's exit."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys

import asyncdag


class Tally:
    count = 0

    def add(self):
        self.count += 1
        return self.count


class Keeper(Tally, asyncdag.Actor):
    def echo(self, value):
        return value


def leave():
    signal.alarm(20)  # so that a child which hangs does not outlive the test
    sys.exit(7)


def fork():
    if (child := os.fork()) == 0:
        leave()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_by_multiprocessing():
    child = multiprocessing.get_context("fork").Process(target=leave)
    child.start()
    child.join()
    return child.exitcode


async def fork_in_a_loop():
    return fork()


async def prepare(stack):
    state = await stack.enter_async_context(asyncdag.open_state())
    graph = await stack.enter_async_context(asyncdag.compile(lambda value: keeper.echo.bind(value)))
    await graph.execute(bytes(1 << 20))
    return graph, await state.create("tally", Tally)


async def report(way, code):
    large = os.urandom(1 << 20)
    counts = await keeper.add(), await tally.add()
    print(f"{way} gave {code}, and the parent has", *counts, await graph.execute(large) == large)


asyncdag.init(log_to_driver=False)
keeper, stack, loop = Keeper.remote(), contextlib.AsyncExitStack(), asyncio.new_event_loop()
graph, tally = loop.run_until_complete(prepare(stack))
loop.run_until_complete(report("os.fork", fork()))
loop.run_until_complete(report("multiprocessing", fork_by_multiprocessing()))
loop.run_until_complete(report("os.fork in a loop", loop.run_until_complete(fork_in_a_loop())))
loop.run_until_complete(stack.aclose())
loop.close()
