"""What is measured, on whom, and to what target."""

import os
import sys
from dataclasses import dataclass, field, replace

from benchmarks.workloads import MIB, RANKS, Shape

US = "asyncdag"
INTERPRETED = "asyncdag-interpreted"
METERED = "asyncdag-metered"


@dataclass(frozen=True)
class Contender:
    source: str  # module:Class under benchmarks.contenders
    on_ray: bool = True
    peer: bool = True
    needs: str | None = None  # an optional module, without which it is left out
    env: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable


# Whether malloc gives a batch's memory back, to fault it in for the next, depends on the process and moves the model's
# rate by a tenth. A ceiling must have the good case.
KEEP_HEAP = {
    "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB),
    "MALLOC_MMAP_THRESHOLD_": str(32 * MIB),
    "MALLOC_TOP_PAD_": str(64 * MIB),
}

CONTENDERS = {
    US: Contender("ours:AsyncDag", peer=False),
    "asyncdag-nopoll": Contender("ours:AsyncDag", peer=False, env={"ASYNCDAG_POLL_US": "0"}),
    INTERPRETED: Contender("ours:AsyncDag", peer=False, env={"ASYNCDAG_INTERPRETED": "1"}),
    METERED: Contender("ours:Metered", peer=False),
    "asyncdag-local": Contender("ours:Local", on_ray=False, peer=False),
    "cgraph": Contender("compiled_graph:Blocking"),
    "cgraph-asyncio": Contender("compiled_graph:Asyncio"),
    "ray": Contender("ray_actors:RayActors"),
    "xoscar": Contender("xoscar_actors:Xoscar", on_ray=False, needs="xoscar"),
    "monarch": Contender(
        "monarch_actors:Monarch", on_ray=False, needs="monarch", python=os.environ.get("MONARCH_PYTHON", sys.executable)
    ),
    "serve": Contender("ray_serve:Serve", env={"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}),
    "dbos": Contender("dbos_workflows:Dbos", on_ray=False, needs="dbos"),
    "floor": Contender("bare:Floor", on_ray=False, peer=False),
    "ceiling": Contender("bare:Ceiling", on_ray=False, peer=False, env=KEEP_HEAP),
}


@dataclass(frozen=True)
class Row:
    title: str
    method: str  # of each contender
    args: tuple[object, ...] = ()
    contenders: tuple[str, ...] = (US,)
    metric: str = "median"
    lead: float | None = None  # the least lead over the best peer
    p99: bool = False  # whether p99 must be no worse than the best peer's
    limit: float = 60  # seconds, after which it counts as hung
    needs: str | None = None


@dataclass(frozen=True)
class Bound:
    """A target for asyncdag's figure on `row`, or for its ratio to the figure of the (row, contender) in `over`."""

    title: str
    row: str
    over: tuple[str, str] | None = None
    at_most: float | None = None
    at_least: float | None = None
    metric: str | None = None  # if not the row's own


@dataclass(frozen=True)
class Suite:
    rows: dict[str, Row]
    bounds: tuple[Bound, ...] = ()
    rounds: int = 5
    nodes: int = 1


def race(title: str, lead: float, *others: str, without: str = "", **shape: object) -> Row:
    peers = ("cgraph", "cgraph-asyncio", "ray", "xoscar", "monarch")
    everyone = (US, INTERPRETED, *(peer for peer in peers if peer.partition("-")[0] != without), *others)
    metric = "rate" if "callers" in shape else "median"
    return Row(title, "graph", (Shape(**shape),), everyone, metric, lead, p99=True, limit=30)


def alone(title: str, metric: str = "median", **shape: object) -> Row:
    return Row(title, "graph", (Shape(**shape),), metric=metric)


def linear(what: str, prefix: str, *sizes: int) -> list[Bound]:
    """Growth counts as linear when ten times the size costs at most fifteen times as much."""
    return [
        Bound(f"{what}: {n:,} against {n // 10:,}", f"{prefix}{n}", (f"{prefix}{n // 10}", US), at_most=15)
        for n in sizes
    ]


RECORDS = {"actors": 2, "method": "step"}
LARGE = {"actors": 4, "array_bytes": 16 * MIB}
GRAPHS = Suite(
    {
        "echo": race("an integer, 1 actor", 5, "floor"),
        "echo-sequential": race("an integer, 1 actor, sequential=True", 1.2, sequential=True),
        "chain": race("an integer through 4", 3, "floor", actors=4),
        "fan-out": race("an integer to 4", 5, "floor", actors=4, fan_out=True),
        "echo-64": race("an integer, 1 actor, 64 callers", 15, callers=64),
        "chain-64": race("an integer through 4, 64 callers", 5, actors=4, callers=64),
        "naps-1000": race("2 nodes that await 10 ms, 1,000 callers", 4, actors=2, method="nap", callers=1000),
        "record": race("a record through 2", 4, "floor", **RECORDS),
        "record-64": race("a record through 2, 64 callers", 12, callers=64, **RECORDS),
        "array-1": race("1 MiB through 2", 2, "floor", actors=2, array_bytes=MIB),
        "array-16": race("16 MiB through 4, x + 1", 1.1, "floor", **LARGE),
        "in-place": race("16 MiB through 4, x += 1", 3, method="add_in_place", **LARGE),
        # Compiled Graph hangs when a node returns the array that it was given.
        "same": race("16 MiB through 4, unchanged", 6, without="cgraph", method="same", **LARGE),
        "readers": race("16 MiB to 4 readers", 1, method="touch", fan_out=True, **LARGE),
        "array-64": race("64 MiB through 2", 1.1, "floor", actors=2, array_bytes=64 * MIB, seconds=1),
        # Last, since a variable that has been propagated stays so.
        "record-features": replace(
            race("a record through 2 pools, 64 callers, retries, propagation", 8, callers=64, **RECORDS),
            method="graph_with_features",
        ),
    }
)


def both_forms(name: str, title: str, **shape: object) -> dict[str, Row]:
    fixed = alone(f"{title}, fixed", "rate" if "callers" in shape else "median", **shape)
    return {
        f"fixed-{name}": fixed,
        f"async-{name}": replace(fixed, title=f"{title}, async def", method="awaiting_chain"),
    }


def against_calls(name: str, title: str, method: str, argument: object) -> dict[str, Row]:
    return {
        f"calls-{name}": Row(f"{title}, direct calls", method, (argument, False)),
        f"async-{name}": Row(f"{title}, async def", method, (argument, True)),
    }


def relative(title: str, name: str, base: str, **target: float) -> Bound:
    return Bound(title, f"async-{name}", (f"{base}-{name}", US), **target)


BRANCHING = {"method": "branching", "contenders": (US, "ray", "serve"), "lead": 10, "limit": 120}
THREE = {"actors": 3, "array_bytes": 16 * MIB}
AWAITING = Suite(
    {
        **both_forms("chain", "an integer through 4", actors=4),
        **both_forms("chain-64", "an integer through 4, 64 callers", actors=4, callers=64),
        **both_forms("record", "a record through 4", actors=4, method="step"),
        **both_forms("record-64", "a record through 4, 64 callers", actors=4, method="step", callers=64),
        **against_calls("step", "a loop's step, an integer", "steps", "add"),
        **against_calls("record-step", "a loop's step, a record", "steps", "step"),
        "branch": Row("a branch, then a record to 16 nodes on a pool", args=(1,), **BRANCHING),
        "branch-64": Row("the same, 64 callers", args=(64,), metric="rate", **BRANCHING),
        **against_calls(
            "in-place", "16 MiB, 3 actors, x += 1", "large_branches", Shape(method="add_in_place", **THREE)
        ),
        **against_calls("same", "16 MiB, 3 actors, unchanged", "large_branches", Shape(method="same", **THREE)),
        **against_calls("array", "16 MiB, 3 actors, x + 1", "large_branches", Shape(**THREE)),
        **{f"wide-{n}": Row(f"a new fan-out of {n:,}", "wide", (n,)) for n in (1000, 10_000)},
    },
    (
        relative("latency of a chain against the fixed graph's", "chain", "fixed", at_most=1.3),
        relative("the same, a record", "record", "fixed", at_most=1.3),
        relative("rate of a chain against the fixed graph's", "chain-64", "fixed", at_least=0.6),
        relative("the same, a record", "record-64", "fixed", at_least=0.6),
        relative("a loop's step against a direct call", "step", "calls", at_most=1.5),
        relative("the same, a record", "record-step", "calls", at_most=1.5),
        relative("16 MiB with branches against direct calls, x += 1", "in-place", "calls", at_most=0.5),
        relative("the same, unchanged", "same", "calls", at_most=0.5),
        relative("the same, x + 1", "array", "calls", at_most=0.5),
        *linear("time by the width of a fan-out", "wide-", 10_000),
    ),
)

LOCAL = ("asyncdag-local",)
SERVICE = Suite(
    {
        "uneven": Row("4 processes, one replica of 4 slow", "uneven", (), (US, "serve"), "p99", lead=1, limit=120),
        **{f"routing-{n}": Row(f"a call to a pool of {n}, local backend", "routing", (n, 1), LOCAL) for n in (2, 64)},
        "at-capacity": Row("offered just over its capacity", "offered", (1.1, 2), metric="rate"),
        "overloaded": Row("offered ten times that; times are of refusals", "offered", (10, 6), metric="rate"),
    },
    (
        Bound("a call to a pool of 64 against one of 2", "routing-64", ("routing-2", *LOCAL), at_most=1.2),
        Bound("rate when overloaded against at capacity", "overloaded", ("at-capacity", US), at_least=0.9),
        Bound("p99 of a refusal", "overloaded", at_most=0.001, metric="p99"),
        Bound("memory when overloaded", "overloaded", at_most=2 * MIB, metric="growth"),
    ),
)

BOTH = {"contenders": (US, "serve"), "limit": 180}
VARIED = {"method": "varied", "metric": "p99", "lead": 1, **BOTH}
POOLS = Suite(
    {
        "burst": Row("200 calls of 50 ms on one replica, and three added", "burst", metric="ratio", **BOTH),
        "varied": Row("calls that await 2 or 200 ms, 4 replicas, 8 callers", args=("wait",), **VARIED),
        "varied-blocking": Row("the same, calls that block", args=("block",), **VARIED),
        "one-actor": Row("the start of one actor, to its first answer", "one_actor", limit=180),
        "from-zero": Row("the first call to a pool of zero", "from_zero", **BOTH),
    },
    (
        Bound("a burst against its ideal time, from when the replicas are ready", "burst", at_most=1.3),
        Bound(
            "the first call to a pool of zero against one actor's start", "from-zero", ("one-actor", US), at_most=1.2
        ),
    ),
    rounds=3,
)

BUSY = {"echo": Shape(callers=64, seconds=1), "record": Shape(callers=64, seconds=1, **RECORDS)}
METRICS = Suite(
    {f"metered-{name}": Row(f"{name}, 64 callers", "graph", (s,), (METERED, US), "rate") for name, s in BUSY.items()},
    tuple(
        Bound(f"rate with metrics: {name}", f"metered-{name}", (f"metered-{name}", US), at_least=0.95) for name in BUSY
    ),
    rounds=15,  # One process's rate differs from the next's by more than metrics cost.
)

RANKED = (US, "cgraph", "cgraph-asyncio", "monarch")
TO_RANKS = {"actors": RANKS, "fan_out": True}
MESHES = Suite(
    {
        "ranks": Row("an integer to 4 ranks", "ranks", (Shape(**TO_RANKS),), RANKED, lead=1.5),
        "ranks-record": Row("a record to 4 ranks", "ranks", (Shape(method="step", **TO_RANKS),), RANKED, lead=3),
        "all-reduce": Row(
            "a step with an all-reduce of 1 KiB", "all_reduce", (), (*RANKED, "floor"), lead=1, needs="torch"
        ),
    },
    (
        Bound("a call to 4 ranks against Monarch's", "ranks", ("ranks", "monarch"), at_most=0.2),
        Bound("the same, a record", "ranks-record", ("ranks-record", "monarch"), at_most=0.2),
    ),
)

STATE_DICT = {"actors": 2, "method": "same", "array_bytes": 4 * MIB}
TENSORS = Suite(
    {
        "tensor": replace(alone("one tensor of 4 MiB through 2", tensors=1, **STATE_DICT), needs="torch"),
        "tensors": replace(alone("1,024 tensors of 4 KiB through 2", tensors=1024, **STATE_DICT), needs="torch"),
    },
    (Bound("1,024 tensors against one", "tensors", ("tensor", US), at_most=20),),
)

BURNS = {"metric": "rate", "actors": 2, "method": "burn"}
SCALING = Suite(
    {
        "in-turn": alone("two 5 ms stages, in turn", **BURNS),
        "overlap": alone("two 5 ms stages, 4 callers", callers=4, **BURNS),
        "overlap-sequential": alone("the same, sequential=True", sequential=True, callers=4, **BURNS),
        **{f"nodes-{n}": Row(f"chain of {n:,} nodes on 4 actors", "long_chain", (n,)) for n in (10, 100, 1000)},
        **{
            f"flight-{n}": alone(f"{n:,} in flight", metric="cpu", actors=2, method="nap", callers=n, seconds=1)
            for n in (1000, 10_000)
        },
        **{f"compile-{n}": Row(f"compile {n:,} nodes", "compile", (n,)) for n in (4, 100, 1000, 10_000)},
        **{f"kept-{n}": Row(f"64 KiB, with {n:,} results kept", "after_keeping", (n,)) for n in (0, 3000)},
        "idle": Row("idle actor, without and with a graph", "idle", metric="added"),
        # Last, since the loops stop polling for a while after it.
        "busy": Row("echo beside two busy processes", "beside_busy", contenders=(US, "asyncdag-nopoll")),
        "local-test": Row("a test on the local backend", "small_test", contenders=LOCAL),
    },
    (
        Bound("rate of overlapped stages against in turn", "overlap", ("in-turn", US), at_least=1.6),
        Bound("the same, sequential=True", "overlap-sequential", ("in-turn", US), at_least=1.6),
        Bound("echo beside busy processes against polling off", "busy", ("busy", "asyncdag-nopoll"), at_most=2),
        *linear("latency by nodes", "nodes-", 100, 1000),
        Bound("CPU an execution: 10,000 in flight against 1,000", "flight-10000", ("flight-1000", US), at_most=1.5),
        Bound("latency with 3,000 results kept against none", "kept-3000", ("kept-0", US), at_most=1.5),
        Bound("compiling 4 nodes", "compile-4", at_most=0.05),
        *linear("compile time by nodes", "compile-", 1000, 10_000),
        Bound("share of a core that an idle graph adds to an actor", "idle", at_most=0.01),
        Bound("a test with two actors and a graph, local backend", "local-test", at_most=0.05),
    ),
)

LEAKS = {
    name: Row(title, method, (count,), metric="growth", limit=900)
    for name, title, method, count in [
        ("executions", "a million executions", "memory_of_executions", 1_000_000),
        ("arrays", "100,000 arrays passed on and shared", "memory_of_arrays", 100_000),
        ("compiles", "a thousand compile-and-close rounds", "memory_of_compiles", 1000),
        ("scopes", "100,000 executions that use a scope", "memory_of_scopes", 100_000),
        ("stalled", "an endless producer and a reader that stalls", "memory_of_stream", 200_000),
        ("map", "map over ten million inputs", "memory_of_map", 10_000_000),
    ]
}
# Flat: after the first tenth of the work, no process grows by more than 2 MiB.
LOOPS = {f"loop-{n}": Row(f"an awaiting loop of {n:,} steps", "long_loop", (n,), limit=900) for n in (100_000, 10**6)}
MEMORY = Suite(
    LEAKS | LOOPS,
    (
        *(Bound(row.title, name, at_most=2 * MIB) for name, row in LEAKS.items()),
        Bound("an awaiting loop of a million steps", "loop-1000000", at_most=2 * MIB, metric="growth"),
        *linear("time by steps", "loop-", 10**6),
    ),
    rounds=1,
)

STATE = Suite(
    {
        "object": Row("remote object, called from an actor", "remote_object", (1,), (US, "ray"), lead=5),
        "object-64": Row("remote object, 64 callers", "remote_object", (64,), (US, "ray"), "rate", lead=10),
        **{f"index-{n}": Row(f"index of {n:,} chunks in reverse", "index", (n,), limit=120) for n in (10_000, 100_000)},
    },
    tuple(linear("index time by chunks", "index-", 100_000)),
)

FAULTS = Suite(
    {
        "retries-0": alone("echo, 64 callers, retries=0", "rate", callers=64),
        "retries-3": alone("echo, 64 callers, retries=3", "rate", retries=3, callers=64),
        "far-echo": Row("echo across Ray nodes", "far_echo", (), (US, "ray"), lead=5),
        "death": Row("kill -9 to the caller's error", "death"),
        "restart": Row("kill -9 to the first good execution", "restart", (), (US, "ray")),
    },
    (
        Bound("rate with retries=3 against retries=0", "retries-3", ("retries-0", US), at_least=0.5),
        Bound("a local death reaches the caller", "death", at_most=0.1),
        Bound("first good execution against a plain Ray actor's restart", "restart", ("restart", "ray"), at_most=1.5),
    ),
    nodes=2,
)

STREAMS = Suite(
    {
        "items": Row("small items, in streams of 2,000", "stream", (2000,), (US, "ray"), "rate", lead=10),
        "first-item": Row("time to the first item of 10", "stream", (10,), (US, "ray"), lead=5),
    }
)

SERVING = Suite(
    {
        "embed": Row(
            "embedding, 64 clients",
            "embed",
            contenders=(US, "serve", "ceiling"),
            metric="rate",
            lead=1,
            p99=True,
            limit=180,
            needs="sentence_transformers",
        )
    },
    (Bound("rate against the model on full batches", "embed", ("embed", "ceiling"), at_least=0.85),),
)

DURABLE = Suite(
    {
        "run-sqlite": Row("a run of five steps, SQLite", "runs", ("sqlite", 1), (US, "dbos"), lead=4),
        "runs-sqlite": Row("200 at once, SQLite", "runs", ("sqlite", 200), (US, "dbos"), "rate", lead=20, limit=180),
        "runs-waiting": Row(
            "200 at once, SQLite, beside 100,000 that wait", "runs", ("sqlite", 200, 100_000), metric="rate", limit=300
        ),
        "run-postgresql": Row("a run of five steps, PostgreSQL", "runs", ("postgresql", 1), (US, "dbos"), lead=4),
        "runs-postgresql": Row(
            "200 at once, PostgreSQL", "runs", ("postgresql", 200), (US, "dbos"), "rate", lead=10, limit=180
        ),
        "resume-1000": Row("resuming a run of 1,000 steps", "resume", (1000,)),
        "resume-10000": Row("resuming a run of 10,000 steps", "resume", (10_000,), limit=180),
    },
    (
        Bound("the caller's memory with 100,000 waiting runs", "runs-waiting", at_most=200 * MIB, metric="resident"),
        Bound("rate beside them against without", "runs-waiting", ("runs-sqlite", US), at_least=0.9),
        Bound("resuming 10,000 steps against 1,000", "resume-10000", ("resume-1000", US), at_most=12),
    ),
    rounds=3,
)

KEYED = Suite(
    {
        "keyed-writes": Row("64 callers change 10,000 keys", "keyed_writes", (64,), (US, "ray"), "rate", lead=5),
        "keyed-write": Row("one caller changes them", "keyed_writes", (1,)),
        "committing": Row("a direct call that commits", "committing_actor"),
        "keyed-read": Row("one caller changes nothing", "keyed_reads"),
        "plain-read": Row("a direct call", "plain_reads"),
        "keyed-100000": Row("64 callers change 100,000 keys", "keyed_writes", (64, 100_000), metric="rate", limit=180),
        "keyed-million": Row("64 callers change a million keys", "keyed_writes", (64, 10**6), metric="rate", limit=900),
        "keyed-recovery": Row("from a host's kill -9 to its first answer", "keyed_recovery"),
    },
    (
        Bound("one caller against a direct call that commits", "keyed-write", ("committing", US), at_most=1.5),
        Bound("a call that changes nothing against a direct call", "keyed-read", ("plain-read", US), at_most=1.5),
        Bound("rate over a million keys against 10,000", "keyed-million", ("keyed-writes", US), at_least=1 / 1.5),
        Bound("a host's memory, against 100,000 keys", "keyed-million", ("keyed-100000", US), 1.1, metric="resident"),
        Bound("recovery, with the host's restart", "keyed-recovery", at_most=2),
    ),
    rounds=3,
)

TOP = Suite(
    {
        "top-none": Row("a record through 2, 64 callers", "watched", (None,), metric="rate"),
        "top-watching": Row("the same, while `top` watches", "watched", ("watching",), metric="rate"),
        "top-killed": Row("the same, after `top` was killed", "watched", ("killed",), metric="rate"),
    },
    (
        Bound("rate while `top` watches", "top-watching", ("top-none", US), at_least=0.95),
        Bound("rate after `top` was killed", "top-killed", ("top-none", US), at_least=0.98),
    ),
    rounds=15,
)

CALLS = Suite(
    {"calls": Row("`asyncdag calls`, 50 actors, 10,000 calls", "calls_command", (50, 10_000), limit=300)},
    (Bound("`asyncdag calls` answers", "calls", at_most=2),),
    rounds=1,
)

SUITES = {
    "graphs": GRAPHS,
    "awaiting": AWAITING,
    "service": SERVICE,
    "pools": POOLS,
    "metrics": METRICS,
    "top": TOP,
    "calls": CALLS,
    "meshes": MESHES,
    "tensors": TENSORS,
    "scaling": SCALING,
    "memory": MEMORY,
    "state": STATE,
    "faults": FAULTS,
    "streams": STREAMS,
    "durable": DURABLE,
    "keyed": KEYED,
    "serving": SERVING,
}
ROWS = {name: row for suite in SUITES.values() for name, row in suite.rows.items()}
