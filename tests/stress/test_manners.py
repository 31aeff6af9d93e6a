"""The library keeps users' code off its own thread, keeps secrets out of reprs, and makes tasks as the loop says."""

import asyncio
import contextvars
import gc
import threading

import pytest
from support import REQUEST, Boom, Counter, collect, start

import asyncdag

from .gauges import Watched, round_trips, soon

# Sequential graphs


def _arrive(board, name):
    board.note((name, "unpickled"), threading.get_ident())
    return Witness(board, name)


class Witness:
    """Notes the threads that pickle and unpickle it."""

    def __init__(self, board, name):
        self.board = board
        self.name = name

    def __reduce__(self):
        self.board.note((self.name, "pickled"), threading.get_ident())
        return _arrive, (self.board, self.name)


def answer(self, ending, witness):
    outcome = Witness(self.board, "outcome")
    if ending == "result":
        return outcome
    raise Boom(outcome) if ending == "exception" else asyncdag.Return(outcome)


@pytest.mark.parametrize("ending", ["result", "exception", "Return"])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["compiling loop", "another loop"])
async def test_a_sequential_graph_pickles_and_unpickles_on_its_callers_thread(a, board, ending, elsewhere):
    async def execute_twice():
        executions = [graph.execute(Witness(board, "input")) for _ in range(2)]
        await asyncio.gather(*executions, return_exceptions=True)
        return threading.get_ident()

    async with asyncdag.compile(lambda witness: a.run.bind(answer, ending, witness), sequential=True) as graph:
        caller = await (asyncio.to_thread(asyncio.run, execute_twice()) if elsewhere else execute_twice())
    assert board.logs["input", "pickled"] == board.logs["outcome", "unpickled"] == [caller] * 2


async def test_a_sequential_graph_pickles_propagated_variables_on_its_callers_thread(a, board):
    asyncdag.propagate(REQUEST)
    async with asyncdag.compile(lambda: a.apply.bind(lambda: REQUEST.get().name), sequential=True) as graph:
        REQUEST.set(Witness(board, "variable"))
        assert await graph.execute() == "variable"
    assert board.logs["variable", "pickled"] == [threading.get_ident()]


async def test_a_sequential_graph_unpickles_the_constants_of_its_result_on_its_callers_thread(a, board):
    async with asyncdag.compile(lambda: (a.echo.bind(), Witness(board, "constant")), sequential=True) as graph:
        await graph.execute()
    assert board.logs["constant", "unpickled"] == [threading.get_ident()]


# Secrets


def shows(text, secret):
    # How a quotation mark is escaped depends on the bytes around it.
    return secret.hex() in text or repr(secret)[2:-1].replace("\\", "") in text.replace("\\", "")


def secrets_of(*workers):
    return [worker._target.address.secret for worker in workers]


async def test_nothing_that_a_user_can_print_shows_an_actors_secret(a, b):
    async def look_around():
        state = asyncdag.current_state()
        proxy = await state.create("counter", Counter, exist_ok=True)
        async with asyncdag.open_state() as inner:
            context = dict(contextvars.copy_context())
        things = [state, inner, proxy, proxy.add, vars(state), vars(proxy), context, asyncdag.current()]
        return [show(thing) for thing in things for show in (repr, str)]

    async def through(worker):
        return await look_around() + await worker.apply(look_around)

    async with asyncdag.compile(lambda: a.apply.bind(through, b)) as graph:
        texts = await graph.execute()
        things = [a, vars(a), a.echo, asyncdag.pool([a, b]), graph, await graph.statistics(), await graph.pending()]
        texts += [show(thing) for thing in things for show in (repr, str)]
    assert [text for text in texts for secret in secrets_of(a, b) if shows(text, secret)] == []


async def test_no_object_of_the_library_shows_an_actors_secret(a, b, c, board, whole_heap):
    """Tracebacks with local variables, debuggers and error trackers print whatever is at hand."""

    async def nested():
        await asyncdag.current_state().create("counter", Counter)
        async with asyncdag.compile(lambda x: c.add.bind(x, b.hold.bind("join", 1))) as graph:
            return await graph.execute(1)

    call = start(a.apply(nested))
    await board.until("join", "start")
    await round_trips(c)
    ours = [thing for thing in gc.get_objects() if str(type(thing).__module__).startswith("asyncdag.")]
    leaks = {type(thing).__name__ for thing in ours for secret in secrets_of(a, b, c) if shows(repr(thing), secret)}
    board.open("join")
    assert await call == 2
    assert len(ours) > 100
    assert leaks == set()


# Task factories

WRAPPED = contextvars.ContextVar("WRAPPED", default=False)


class Workshop(Watched, max_concurrency=1):
    async def wrap_tasks(self):
        async def wrap(coroutine):
            WRAPPED.set(True)
            return await coroutine

        loop = asyncio.get_running_loop()
        loop.set_task_factory(lambda loop, coroutine, **options: asyncio.Task(wrap(coroutine), loop=loop, **options))

    async def refuse_a_task(self, ordinal):
        left = iter(range(ordinal - 1))

        def factory(loop, coroutine, **options):
            if next(left, None) is None:
                loop.set_task_factory(None)
                raise Boom("no task")
            return asyncio.Task(coroutine, loop=loop, **options)

        asyncio.get_running_loop().set_task_factory(factory)

    async def wrapped(self, *after):
        return WRAPPED.get()

    def wrapped_without_awaiting(self):
        return WRAPPED.get()

    async def wrapped_stream(self):
        yield WRAPPED.get()

    @asyncdag.batch(max_size=1, max_wait=0)
    async def wrapped_batch(self, items):
        return [WRAPPED.get()]


@pytest.fixture
def workshop(board):
    return Workshop.remote(board)


async def test_calls_of_every_kind_run_in_tasks_from_the_loops_factory(workshop):
    async def look():
        async with asyncdag.compile(lambda: workshop.wrapped.bind(workshop.echo.bind())) as graph:
            calls = [
                workshop.wrapped(),
                workshop.wrapped_without_awaiting(),
                workshop.wrapped_batch(0),
                graph.execute(),
            ]
            return [*await asyncio.gather(*calls), *await collect(workshop.wrapped_stream())]

    assert await look() == [False] * 5
    await workshop.wrap_tasks()
    assert await look() == [True] * 5


async def test_a_call_in_a_wrapped_task_can_be_cancelled(workshop, board):
    await workshop.wrap_tasks()
    call = start(workshop.hold("wrapped"))
    await board.until("wrapped", "start")
    call.cancel()
    assert await soon(workshop.wrapped())
    assert board.logs["wrapped"] == ["start", "cancelled"]


async def test_a_factory_that_raises_fails_that_call_only(workshop):
    await workshop.refuse_a_task(1)
    with pytest.raises(Boom, match="no task"):
        await soon(workshop.echo(1))
    assert await soon(workshop.echo(2)) == 2


async def test_a_factory_that_raises_fails_that_stream_only(workshop):
    await workshop.refuse_a_task(1)
    with pytest.raises(Boom, match="no task"):
        await soon(collect(workshop.count("stream", 2)))
    assert await soon(collect(workshop.count("stream", 2))) == [0, 1]


@pytest.mark.parametrize("ordinal", [1, 2], ids=["first node", "second node"])
async def test_a_factory_that_raises_fails_that_execution_only(workshop, a, ordinal):
    async with asyncdag.compile(lambda x: a.echo.bind(workshop.add.bind(workshop.add.bind(x)))) as graph:
        await workshop.refuse_a_task(ordinal)
        with pytest.raises(Boom, match="no task"):
            await soon(graph.execute(0))
        assert await soon(graph.execute(1)) == 3


@pytest.mark.parametrize("ordinal", [1, 2, 3], ids=["for the item", "for gathering", "for the batch"])
async def test_a_factory_that_raises_fails_that_batch_only(workshop, ordinal):
    await workshop.refuse_a_task(ordinal)
    with pytest.raises(Boom, match="no task"):
        await soon(workshop.wrapped_batch(0))
    assert await soon(workshop.wrapped_batch(0)) is False


def cancel_a_new_task(self, ordinal):
    """Do what `for task in asyncio.all_tasks(): task.cancel()` does to a task that has yet to take a step."""
    left, loop = iter(range(ordinal - 1)), asyncio.get_running_loop()

    def factory(loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if next(left, None) is None:
            loop.set_task_factory(None)
            task.cancel()
        return task

    loop.set_task_factory(factory)


@pytest.mark.parametrize(
    ("method", "ordinal"),
    [("echo", 1), ("wrapped_batch", 1), ("wrapped_batch", 2), ("wrapped_batch", 3)],
    ids=["call", "item", "gathering", "batch"],
)
async def test_a_task_that_is_cancelled_before_its_first_step_fails_its_call_only(workshop, method, ordinal):
    await workshop.run(cancel_a_new_task, ordinal)
    with pytest.raises(asyncdag.Error, match="CancelledError"):
        await soon(getattr(workshop, method)(0))
    assert not await soon(getattr(workshop, method)(0))
    await soon(asyncdag.stop(workshop))


class Abort(BaseException):
    pass


class AbortsWhenPickled:
    def __reduce__(self):
        raise Abort


@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_map_raises_a_base_exception_from_pickling_an_input(a, return_exceptions):
    async with asyncdag.compile(lambda value: a.echo.bind(value)) as graph:
        with pytest.raises(Abort):
            await soon(collect(graph.map([1, AbortsWhenPickled()], return_exceptions=return_exceptions)))
