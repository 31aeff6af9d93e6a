"""Rounds of executions, each with the check of its answers and its effects."""

import asyncio
import collections
import contextlib
import itertools

import asyncdag

from .actors import Book, Hiccup, Refusal, deflated, fails_alone, inflated
from .interrupts import number_in

ROUND = 16
ITEMS = 3
RANKS = 2
RETRIES = 50
"""More than any execution meets faults, so that one which is retried has no excuse to fail."""
CANCELLED_SHARE = 0.03
FAULTS = (asyncdag.ActorDiedError, asyncdag.LinkLostError)
UNFINISHED = object()


class Workloads:
    def __init__(self, workers, mesh):
        self.workers = workers
        self.mesh = mesh
        self.pool = asyncdag.pool(workers[1:])
        self.started = self.effects = 0
        self.outcomes = collections.Counter()
        self.violations = []
        self.cancels = True
        self.rounds = [
            self.own_scope,
            self.shared_scope,
            self.unretried,
            self.index,
            self.reduced,
            self.streamed,
            self.forwarded,
            self.passed_on,
            self.awaited,
            self.awaited_stream,
            self.meshed,
            self.nested_retries,
            self.one_value,
            self.one_replica,
            self.uncopied,
            self.caught,
        ]
        self.interrupted = collections.Counter()
        """How many executions each interrupt has failed."""
        self._tokens = itertools.count(1)
        self._harms_begun = self._harms_ended = 0

    @contextlib.contextmanager
    def harming(self):
        """Mark a fault that may cost executions a retry. A round that overlaps none has stricter checks."""
        self._harms_begun += 1
        try:
            yield
        finally:
            self._harms_ended += 1

    @contextlib.asynccontextmanager
    async def compiled(self):
        a, b, c = self.workers
        pool, mesh = self.pool, self.mesh

        def diamond(token):
            top = a.write.bind(token, "top")
            left = b.write.options(concurrency_group="narrow").bind(token, "left", top)
            right = c.write.bind(token, "right", top)
            return top, left, right, a.read.bind(3), c.deflate.bind(b.inflate.bind(token))

        def pooled(token):
            left = pool.write.options(key=token).bind(token, "left")
            return left, a.write.bind(token, "right", left)

        def nested(token):
            return b.write.bind(token, "left"), c.delegate.bind(a, token), c.relay_to.bind(pool, token)

        def locate(chunk):
            return pool.locate.options(concurrency_group="narrow").bind(chunk[0], chunk[1])

        def reduce(token):
            return c.collect.bind(pool.relay.bind(a.produce.bind(token, ITEMS)))

        def stream(token):
            return a.relay.bind(pool.produce.bind(token, ITEMS))

        def forward(data):
            return a.forward.bind(b.forward.bind(c.forward.bind(data))), pool.deflate.bind(data)

        def pass_on(token):
            array = c.bump.bind(b.bump.bind(a.spread.bind(token)))
            return a.bump.bind(array), [reader.extremes.bind(array) for reader in (a, b, c)]

        def pass_on_once(token):
            return pass_on(token)

        async def agent(token, label="right"):
            """A branch, a loop over a held array, a fan-out of a varying width, and a reader of an early value."""
            top = a.write.bind(token, "top")
            array = pool.spread.bind(await top[0])
            for stage in (b, a, c)[: 1 + token % 3]:
                array = stage.bump.bind(array)
                if await array[0] % 2:
                    await asyncio.sleep(0)
            write = pool.write.options(spread=True)
            parts = [write.bind(top[0], part, array) for part in range(token % 5)]
            answers = await c.forward.bind([top, *parts, b.write.bind(token, label, top)])
            return answers, a.extremes.bind(array), a.read.bind(len(answers))

        async def agent_once(token):
            return await agent(token, "unretried")

        async def generate(token):
            """The function and a node read one stream."""
            items = pool.produce.bind(await a.forward.bind(token), ITEMS)
            collected, seen = c.collect.bind(items), []
            async for item in items:
                seen.append(item)
                yield item
            self.expect("what another reader of the stream had", await collected, seen)

        def ranked(token):
            answers = mesh.write.bind(token, asyncdag.scatter(mesh.inflate.bind(a.forward.bind(token))))
            return answers, b.read.options(after=answers).bind(RANKS)

        def inner(token):
            return pool.write_and_hiccup.bind(token, "inner")

        def delegating(token):
            return c.delegate_and_hiccup.bind(a, token)

        async def outer(token):
            return await self.graphs["inner"].execute(token), await self.graphs["delegating"].execute(token)

        def drawn(token):
            """Every branch must have the same draw, even one whose key is a part of that draw."""
            top = b.draw.bind(token)
            left = a.forward.bind(top)
            return top, left, b.forward.options(after=left).bind(top), pool.forward.options(key=top["id"]).bind(top)

        async def drawn_and_awaited(token):
            top = pool.draw.bind(token)
            seen = [await top]
            for stage in (a, b, c):
                seen.append(await stage.forward.bind(top))
            return *seen, top

        async def drawn_and_glimpsed(token):
            top = b.draw.bind(token)
            glimpse = {"token": token, "id": await top["id"]}
            return glimpse, await a.forward.bind(top), await c.forward.bind(top)

        def signed(token):
            routes = pool.sign, pool.sign.options(key=a.forward.bind(token))
            first = [route.bind(token) for route in routes]
            return first, [route.bind(token, a.forward.bind(first)) for route in routes]

        async def signed_in_turn(token):
            routes = pool.sign, pool.sign.options(key=token)
            first = [await route.bind(token) for route in routes]
            return first, [await route.bind(token, first) for route in routes]

        async def signed_once(token):
            return await signed_in_turn(3 * token + 1)  # No such token has a hiccup.

        def drained(token):
            rows = a.forward.options(copy=False).bind([token, 1, 2])
            total = a.drain.bind(token, rows)
            return total, b.forward.options(after=total).bind(rows)

        async def drained_late(token):
            rows = a.forward.options(copy=False).bind([token, 1, 2])
            await b.forward.bind(token)
            total = a.drain.bind(token, rows)
            return await asyncdag.resolve((total, b.forward.options(after=total).bind(rows)))

        async def forgiving(token):
            """The write must happen, though its only reader fails for another input's sake."""
            with contextlib.suppress(Refusal):
                await c.forward.bind([pool.write.bind(token, "kept", b.forward.bind(token)), a.refuse.bind()])

        retried = [diamond, pooled, locate, reduce, stream, forward, pass_on, agent, generate, ranked, inner, drawn]
        retried += [drawn_and_awaited, drawn_and_glimpsed, signed, signed_in_turn, drained, drained_late, forgiving]
        options = {pipeline: {} for pipeline in (nested, pass_on_once, agent_once, outer, signed_once)}
        options |= {pipeline: {"retries": RETRIES, "retry_on": Hiccup} for pipeline in retried}
        # A fault under a call that a node makes reaches the graph as that node's exception.
        options[delegating] = {"retries": RETRIES, "retry_on": (Hiccup, *FAULTS)}
        async with contextlib.AsyncExitStack() as stack:
            self.graphs = {}
            for pipeline, own in options.items():
                self.graphs[pipeline.__name__] = await stack.enter_async_context(asyncdag.compile(pipeline, **own))
            yield

    def expect(self, what, got, wanted):
        if got != wanted:
            self.violations.append(f"{what}: got {got!r}, but expected {wanted!r}")

    def _count_failure(self, error):
        """Return whether an interrupt was its cause."""
        number = number_in(str(error))
        if number is not None:
            self.interrupted[number] += 1
        self.outcomes[type(error).__name__ if number is None else "interrupted"] += 1
        return number is not None

    async def _run(self, random, execute, excused=()):
        """Run a round's executions at once, cancelling some. Give each token's result."""

        async def one(token, patience):
            self.started += 1
            try:
                async with asyncio.timeout(patience if self.cancels else None):
                    result = await execute(token)
            except TimeoutError:
                self.outcomes["cancelled"] += 1
            except Exception as error:
                if not self._count_failure(error) and not isinstance(error, excused):
                    self.violations.append(f"{execute.__qualname__}({token}) raised {error!r}")
            else:
                self.outcomes["succeeded"] += 1
                return result
            return UNFINISHED

        tokens = [next(self._tokens) for _ in range(ROUND)]
        patiences = [random.expovariate(200) if random.random() < CANCELLED_SHARE else None for _ in tokens]
        return dict(zip(tokens, await asyncio.gather(*map(one, tokens, patiences)), strict=True))

    def _audit(self, entries, receipts):
        """No effect is in the book twice, and each that was answered is on the line that its answer gave."""
        self.effects += len(entries)
        self.expect("repeated effects", [e for e, count in collections.Counter(entries).items() if count > 1], [])
        for token, label, (owner, line) in receipts:
            self.expect("an answer's token", owner, token)
            self.expect(f"line {line}", entries[line : line + 1], [(token, label)])

    async def own_scope(self, random):
        for token, result in _finished(await self._run(random, self.graphs["diamond"].execute)):
            *answers, entries, echo = result
            self._audit(entries, zip([token] * 3, ("top", "left", "right"), answers, strict=True))
            self.expect("an own scope's effects and its large value", (len(entries), echo), (3, token))

    async def shared_scope(self, random):
        await self._share(random, "pooled", ("left", "right"), ())

    async def unretried(self, random):
        await self._share(random, "nested", ("left", "nested", "through a copy"), FAULTS)

    async def _share(self, random, graph, labels, excused):
        async with asyncdag.open_state() as state:
            book = await state.create("book", Book)
            results, line = await asyncio.gather(
                self._run(random, self.graphs[graph].execute, excused), book.write(0, "driver")
            )
            receipts = [
                (token, *pair) for token, result in _finished(results) for pair in zip(labels, result, strict=True)
            ]
            self._audit(await book.read(), [*receipts, (0, "driver", (0, line))])

    async def index(self, random):
        lengths = [random.randrange(100) for _ in range(ROUND)]
        offsets = [0, *itertools.accumulate(lengths)]
        chunks = random.sample(list(enumerate(lengths)), ROUND)
        self.started += ROUND
        results = [result async for result in self.graphs["locate"].map(chunks, return_exceptions=True)]
        self.outcomes["succeeded"] += sum(type(result) is tuple for result in results)
        interrupted = [result for result in results if type(result) is not tuple and self._count_failure(result)]
        for (position, _), result in zip(chunks, results, strict=True):
            # An execution that fails breaks the barrier at which the later chunks wait for its length.
            if not (result in interrupted or (interrupted and isinstance(result, asyncdag.BrokenStateError))):
                self.expect("an offset", result, (position, offsets[position]))

    async def forwarded(self, random):
        """Each process sends small and large values, the driver too."""

        def data(token):
            return inflated(token, large=token % 4 == 0)

        async def forward(token):
            return await self.graphs["forward"].execute(data(token))

        for token, (echo, seen) in _finished(await self._run(random, forward)):
            self.expect("a forwarded value", (deflated(echo), len(echo), seen), (token, len(data(token)), token))

    async def passed_on(self, random):
        """Arrays are changed in place, kept, passed on and shared, with retries and without."""
        graph, excused = random.choice([("pass_on", ()), ("pass_on_once", FAULTS)])
        for token, (array, seen) in _finished(await self._run(random, self.graphs[graph].execute, excused)):
            self.expect("an array that was passed on", (array.min(), array.max()), (token + 3, token + 3))
            self.expect("an array that was shared", seen, [(token + 2, token + 2)] * 3)

    async def awaited(self, random):
        graph, label, excused = random.choice([("agent", "right", ()), ("agent_once", "unretried", FAULTS)])
        for token, result in _finished(await self._run(random, self.graphs[graph].execute, excused)):
            answers, extremes, entries = result
            labels = ["top", *range(token % 5), label]
            self._audit(entries, zip([token] * len(labels), labels, answers, strict=True))
            self.expect("an array that was held", extremes, (token + 1 + token % 3,) * 2)

    async def awaited_stream(self, random):
        await self.streamed(random, "generate")

    async def nested_retries(self, random):
        await self._share(random, "outer", ("inner", "nested"), ())

    async def one_value(self, random):
        """Only a function that has seen a mere part of a lost draw may fail for it."""
        graph, excused = random.choice(
            [("drawn", ()), ("drawn_and_awaited", ()), ("drawn_and_glimpsed", asyncdag.RecoveryFailed)]
        )
        for token, draws in _finished(await self._run(random, self.graphs[graph].execute, excused)):
            self.expect(f"the draws in {graph}", list(draws), [{"token": token, "id": draws[0]["id"]}] * len(draws))

    async def one_replica(self, random):
        """Neither a hiccup nor a change of members moves an execution or its key. Without retries, nothing does."""
        graph, excused = random.choice([("signed", ()), ("signed_in_turn", ()), ("signed_once", FAULTS)])
        harms = self._harms_ended
        for _, (first, second) in _finished(await self._run(random, self.graphs[graph].execute, excused)):
            if harms == self._harms_begun:
                self.expect(f"the replicas and incarnations in {graph}", second, first)
            elif graph == "signed_once":
                self.expect(f"the replicas in {graph}", [name for name, _ in second], [name for name, _ in first])

    async def uncopied(self, random):
        graph = random.choice(["drained", "drained_late"])
        for token, result in _finished(await self._run(random, self.graphs[graph].execute)):
            self.expect(f"a copy=False value in {graph}", result, (token + 3, [token, 1, 2]))

    async def caught(self, random):
        """An interrupt can fail the write too, and the wait that raised `Refusal` then stands for both."""
        harms = self._harms_ended
        async with asyncdag.open_state() as state:
            book = await state.create("book", Book)
            results = await self._run(random, self.graphs["forgiving"].execute)
            self._audit(entries := await book.read(), [])
        if harms == self._harms_begun:
            missing = [token for token, _ in _finished(results) if (token, "kept") not in entries]
            self.expect("executions that succeeded without their write", missing, [])

    async def meshed(self, random):
        """Direct calls, which are not retried, mix with those of a graph."""

        async def ranked(token):
            try:
                return await self.graphs["ranked"].execute(token)
            except Hiccup:
                self.expect("some rank failed alone", any(fails_alone(token, rank) for rank in range(RANKS)), True)
                raise

        counts, results = await asyncio.gather(
            self._run(random, self.mesh.count, FAULTS), self._run(random, ranked, Hiccup)
        )
        for _, agreed in _finished(counts):
            self.expect("the ranks' incarnations and histories", agreed, agreed[:1] * RANKS)
        for token, (answers, entries) in _finished(results):
            agreed, shards, receipts, finishes = zip(*answers, strict=True)
            self.expect("how often each rank finished one call in one incarnation", finishes, (1,) * RANKS)
            self.expect("the ranks' incarnations and histories", agreed, agreed[:1] * RANKS)
            self.expect("what went from rank to rank", shards, tuple(range(token, token + RANKS)))
            self._audit(entries, [(token, *pair) for pair in enumerate(receipts)])

    async def reduced(self, random):
        for token, items in _finished(await self._run(random, self.graphs["reduce"].execute)):
            self.expect("a reduced stream", items, [(token, line) for line in range(ITEMS)])

    async def streamed(self, random, graph="stream"):
        received = collections.defaultdict(list)
        excused = (*FAULTS, asyncdag.RecoveryFailed)

        async def read(token):
            try:
                async with self.graphs[graph].stream(token) as items:
                    async for item in items:
                        received[token].append(item)
            except excused as error:
                self.expect(f"{graph} had given an item before {error!r}", bool(received[token]), True)
                raise
            self.expect("the length of a stream that ended", len(received[token]), ITEMS)

        async with asyncdag.open_state() as state:
            book = await state.create("book", Book)
            await self._run(random, read, excused)
            receipts = [(token, *pair) for token, items in received.items() for pair in enumerate(items)]
            self._audit(await book.read(), receipts)


def _finished(results):
    return [(token, result) for token, result in results.items() if result is not UNFINISHED]
