"""An exception that resists being described or pickled still ends its call, once, and gives the slot back."""

import asyncio
import contextlib

import pytest
from support import collect, start

import asyncdag

from .gauges import soon


class Odd(Exception):
    """Each subclass misbehaves in one way."""


def refuse(*args):
    raise RuntimeError("refused")


def leave(*args):
    raise SystemExit(1)


class Mute:
    __str__ = __repr__ = refuse


class AnswersAnyAttribute(Odd):
    def __getattr__(self, name):
        return 7


class LooksAttributesUp(Odd):
    def __getattr__(self, name):
        return {}[name]


class HidesItsAttributes(Odd):
    def __getattribute__(self, name):
        return super().__getattribute__(name) if name == "__class__" else refuse()


class NotesAreNone(Odd):
    __notes__ = None


class NotesAreANumber(Odd):
    __notes__ = 7


class NotesHaveNoText(Odd):
    __notes__ = [Mute()]


class NotesRaise(Odd):
    __notes__ = property(refuse)


class HasNoText(Odd):
    __str__ = __repr__ = leave


class TextIsNotUnicode(Odd):
    def __str__(self):
        return "\ud800"


class HasNoTruthOrEquality(Odd):
    __bool__ = __eq__ = __hash__ = refuse


class IsFalse(Odd):
    def __len__(self):
        return 0


class ExitsWhenPickled(Odd):
    __reduce__ = leave


class CancelsWhenPickled(Odd):
    def __reduce__(self):
        raise asyncio.CancelledError


class RaisesItselfWhenPickled(Odd):
    __str__ = refuse

    def __reduce__(self):
        raise self


class ExitsWhenUnpickled(Odd):
    def __reduce__(self):
        return leave, ()


class HidesNames(type):
    __name__ = property(refuse)


class HasNoName(Odd, metaclass=HidesNames):
    pass


class HoldsAnOddOne(ExceptionGroup):
    def __new__(cls):
        return super().__new__(cls, "several", [LooksAttributesUp(), ExitsWhenPickled()])

    def __init__(self):
        pass


KINDS = [*Odd.__subclasses__(), HoldsAnOddOne]

pytestmark = pytest.mark.parametrize("kind", KINDS, ids=[kind.__qualname__ for kind in KINDS])


async def outcome(awaitable):
    """Return the type and the notes of what is raised. Pytest could not show the exception itself."""

    async def catch():
        try:
            await awaitable
        except Exception as error:
            return type(error), "\n".join(object.__getattribute__(error, "__dict__").get("__notes__", ()))
        return None, "nothing was raised"

    return await soon(catch())


async def check_raises(awaitable, kind, where):
    raised, notes = await outcome(awaitable)
    assert raised in (kind, asyncdag.Error)
    assert where in notes


class Thrower(asyncdag.Actor, max_concurrency=1):
    """It has one slot, so `runs` answers only if the call before it gave that back."""

    def __init__(self, kind):
        self.kind = kind
        self.count = 0

    def throw(self):
        self.count += 1
        raise self.kind()

    async def throw_later(self):
        await asyncio.sleep(0)
        self.throw()

    @asyncdag.batch(max_size=2, max_wait=60)
    async def throw_for_all(self, items):
        self.throw()

    @asyncdag.batch(max_size=2, max_wait=60)
    async def fail_some(self, items):
        return [self.kind() if fails else "spared" for fails in items]

    async def throw_after_an_item(self):
        yield "item"
        self.throw()

    async def give_what_throws_when_pickled(self):
        return Unpicklable(self.kind)

    async def runs(self):
        return self.count


class Unpicklable:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        raise self.kind()


@pytest.fixture
def thrower(kind):
    return Thrower.remote(kind)


async def test_a_call_raises_it(thrower, kind):
    await check_raises(thrower.throw(), kind, "node Thrower.throw")
    await check_raises(thrower.throw_later(), kind, "node Thrower.throw_later")
    assert await soon(thrower.runs()) == 2


async def test_a_graph_raises_it_and_spares_its_other_executions(kind, a, board):
    def check(fails):
        if fails:
            raise kind()
        return "spared"

    async with asyncdag.compile(lambda fails: a.hold.bind("last", a.apply.bind(check, fails))) as graph:
        bystander = start(graph.execute(False))
        await board.until("last", "start")
        await check_raises(graph.execute(True), kind, "node Watched.apply")
        board.open("last")
        assert await soon(bystander) == "spared"
    assert board.logs["last"] == ["start", "end"]


async def test_it_does_not_hang_a_call_whose_result_raises_it_when_pickled(thrower):
    raised, _ = await outcome(thrower.give_what_throws_when_pickled())
    assert raised is asyncdag.Error
    assert await soon(thrower.runs()) == 0


async def test_each_item_of_a_batch_raises_it(thrower, kind):
    await asyncio.gather(*[check_raises(thrower.throw_for_all(n), kind, "Thrower.throw_for_all") for n in range(2)])
    assert await soon(thrower.runs()) == 1


async def test_in_a_batchs_results_it_fails_only_its_own_item(thrower, kind):
    failing = check_raises(thrower.fail_some(True), kind, "Thrower.fail_some")
    assert await soon(asyncio.gather(failing, thrower.fail_some(False))) == [None, "spared"]
    assert await soon(thrower.runs()) == 0


async def test_a_stream_raises_it_after_its_items(thrower, kind):
    stream = thrower.throw_after_an_item()
    assert await soon(anext(stream)) == "item"
    await check_raises(collect(stream), kind, "Thrower.throw_after_an_item")
    assert await soon(thrower.runs()) == 1


async def test_it_passes_through_a_node_that_reads_the_stream(thrower, kind, a):
    async with asyncdag.compile(lambda: a.collect.bind(thrower.throw_after_an_item.bind())) as graph:
        await check_raises(graph.execute(), kind, "Raised in node")
    assert await soon(thrower.runs()) == 1


class Touchy:
    """A remote object."""

    def __init__(self, board, kind, broken=False):
        self.board = board
        self.kind = kind
        self.armed = False
        if broken:
            self.throw()

    def throw(self):
        self.board.note("object", "run")
        raise self.kind()

    def arm(self):
        self.armed = True

    @asyncdag.when(lambda self: self.armed and self.throw())
    def guarded(self):
        return "passed"

    @asyncdag.when(lambda self: self.armed)
    def wait(self):
        return "armed"


class AsyncTouchy(Touchy):
    async def throw_later(self):
        await asyncio.sleep(0)
        self.throw()


async def test_a_remote_objects_method_runs_once_and_raises_it(board, kind):
    async with asyncdag.open_state() as state:
        plain = await state.create("plain", Touchy, board, kind)
        awaiting = await state.create("awaiting", AsyncTouchy, board, kind)
        bystander = start(plain.wait())
        await check_raises(plain.throw(), kind, "plain.throw")
        await check_raises(awaiting.throw_later(), kind, "awaiting.throw_later")
        await check_raises(state.create("broken", Touchy, board, kind, True), kind, "create('broken')")
        await plain.arm()
        assert await soon(bystander) == "armed"
    assert board.counts["object", "run"] == 3


async def test_a_guard_raises_it_to_its_own_caller_only(board, kind):
    async with asyncdag.open_state() as state:
        touchy = await state.create("touchy", Touchy, board, kind)
        waiting = start(check_raises(touchy.guarded(), kind, "the guard of touchy.guarded"))
        for _ in range(2):
            await state.get("touchy")
        assert not waiting.done()
        assert await soon(touchy.arm()) is None
        await waiting
        await check_raises(touchy.guarded(), kind, "the guard of touchy.guarded")
    assert board.counts["object", "run"] == 2


class Fragile(asyncdag.Actor):
    def __init__(self, kind, when):
        self.kind = kind
        self.when = when
        self.reach("__init__")

    def reach(self, moment):
        if moment == self.when:
            raise self.kind()

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        self.reach("entering")
        yield
        self.reach("leaving")

    async def ping(self):
        return "pong"


@pytest.mark.parametrize("when", ["__init__", "entering"])
async def test_an_actor_that_raises_it_as_it_starts_has_died(kind, when):
    with pytest.raises(asyncdag.ActorDiedError, match="its __init__ or its lifespan raised"):
        await soon(Fragile.remote(kind, when).ping())


async def test_stop_raises_it_from_the_end_of_the_lifespan(kind):
    fragile = Fragile.remote(kind, "leaving")
    assert await fragile.ping() == "pong"
    await check_raises(asyncdag.stop(fragile), kind, "Fragile.lifespan")
