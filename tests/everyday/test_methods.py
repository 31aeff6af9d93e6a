"""What can be called on the plain object can be called through its handle."""

import asyncio
import functools
from unittest import mock

import pytest
from support import collect

import asyncdag


def repeatable(function):
    @functools.wraps(function)
    def wrapper(*args, times=1):
        return [function(*args) for _ in range(times)][-1]

    return wrapper


def as_admin(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, "admin", *args, **kwargs)

    return wrapper


def listed(function):
    @functools.wraps(function)
    async def wrapper(self, stop):
        return await collect(function(self, stop))

    return wrapper


def in_a_thread(function):
    @functools.wraps(function)
    def wrapper(*args):
        return asyncio.get_running_loop().run_in_executor(None, function, *args)

    return wrapper


class Doubler:
    def __call__(self, number):
        return 2 * number


class Binder:
    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner):
        return functools.partial(self.function, instance)


class Fluent:
    def __getattr__(self, name):
        if name in ("__getstate__", "__setstate__"):
            raise AttributeError(name)
        return Fluent()

    def __call__(self):
        return "called"


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


class Toolbox(asyncdag.Actor, concurrency_groups={"side": 1}):
    @as_admin
    def __init__(self, user, start=0):
        self.count = start

    @repeatable
    def bump(self):
        self.count += 1
        return self.count

    @as_admin
    async def greet(self, user, greeting):
        return f"{greeting}, {user}"

    @asyncdag.batch(max_size=2, max_wait=0)
    @as_admin
    def sign(self, user, letters):
        return [f"{letter} {user}" for letter in letters]

    async def numbers(self, stop):
        for number in range(stop):
            yield number

    def where(self, label):
        return label, asyncdag.current().group

    first_two = functools.partialmethod(numbers, 2)
    all_numbers = listed(numbers)
    aside = asyncdag.method(concurrency_group="side")(functools.partialmethod(where, "aside"))
    double = Doubler()
    binary = staticmethod(functools.partial(int, base=2))
    largest = max
    halve = in_a_thread(lambda self, number: number / 2)
    miscounted = in_a_thread(numbers)
    bound = Binder(where)
    api = Fluent()

    @functools.lru_cache(maxsize=2)  # noqa: B019
    def once(self, key):
        return self.bump()

    def fibonacci(self, n):
        return fibonacci(n), self.ten

    @functools.cached_property
    def ten(self):
        return 10

    @functools.singledispatchmethod
    def kind(self, value):
        return "thing"

    @kind.register
    def _(self, value: int):
        return "number"

    class Settings:
        pass


@pytest.fixture(scope="module")
def toolbox(backend):
    return Toolbox.remote(start=5)


async def test_a_decorator_may_add_a_parameter(toolbox):
    before = await toolbox.bump()
    assert await toolbox.bump(times=3) == before + 3


async def test_a_decorator_may_supply_a_parameter(toolbox):
    assert await toolbox.greet("Hi") == await toolbox.greet.remote("Hi") == "Hi, admin"
    async with asyncdag.compile(lambda text: toolbox.sign.bind(toolbox.greet.bind(text))) as graph:
        assert await graph.execute("Bye") == "Bye, admin admin"
    with pytest.raises(TypeError, match="greeting"):
        await toolbox.greet()


async def test_the_outermost_async_def_decides_what_is_a_stream(toolbox):
    assert await collect(toolbox.first_two()) == await toolbox.all_numbers(2) == [0, 1]
    with pytest.raises(TypeError, match="stop"):
        toolbox.all_numbers()


async def test_a_decorator_may_give_a_future_of_the_result_but_not_of_a_stream(toolbox):
    assert await toolbox.halve(3) == 1.5
    with pytest.raises(TypeError, match="miscounted is a stream, but its decorator gave a Future"):
        await collect(toolbox.miscounted(1))


async def test_a_method_need_not_be_a_function(toolbox):
    assert await toolbox.aside() == ("aside", "side")
    assert [await toolbox.double(4), await toolbox.binary("11"), await toolbox.largest(1, 2)] == [8, 3, 2]
    assert [await toolbox.kind(1), await toolbox.kind("")] == ["number", "thing"]
    assert [await toolbox.bound("here"), await toolbox.api()] == [("here", None), "called"]
    assert not {"ten", "Settings"} & set(dir(toolbox))


async def test_caches_work_in_a_module_that_workers_cannot_import(toolbox, worker):
    assert await toolbox.once("key") == await toolbox.once("key")
    assert await toolbox.fibonacci(80) == (23416728348467685, 10)
    cached = functools.lru_cache(maxsize=3, typed=True)(lambda: None)
    assert await worker.apply(lambda: cached.cache_parameters()) == {"maxsize": 3, "typed": True}


@pytest.mark.parametrize("autospec", [False, True])
async def test_a_method_may_be_a_mock_from_the_start(on_local, autospec):
    with mock.patch.object(Toolbox, "all_numbers", autospec=autospec or None, return_value="mocked") as mocked:
        assert await Toolbox.remote().all_numbers(7) == "mocked"
    assert mocked.await_args.args[-1] == 7


async def test_a_patch_after_the_first_call_takes_effect_until_it_is_undone(on_local, toolbox):
    async with asyncdag.compile(lambda text: toolbox.greet.bind(greeting=text)) as graph:

        async def answers():
            return [await toolbox.greet("a"), await graph.execute("a"), await toolbox.sign("a")]

        real = await answers()
        with mock.patch.multiple(Toolbox, greet=mock.AsyncMock(return_value=1), sign=mock.AsyncMock(return_value=[2])):
            assert await answers() == [1, 1, 2]
        assert await answers() == real
