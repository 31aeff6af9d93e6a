import pathlib
import shutil
import sys

import pytest

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "testing"

ACTORS = """
import asyncio, contextlib, os, pathlib, sys
import pytest
import asyncdag

class Counter(asyncdag.Actor):
    def __init__(self, farewell=None):
        self.count, self.farewell = 0, farewell
        self.hanging = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        if self.farewell:
            pathlib.Path(self.farewell).touch()

    async def add(self, amount):
        self.count += amount
        return self.count

    async def hang(self):
        self.hanging.set()
        await asyncio.Event().wait()

    async def until_hanging(self):
        await self.hanging.wait()

    async def pid(self):
        return os.getpid()
"""

LIFETIMES = """
left = {}

@pytest.fixture(scope="module")
def shared(asyncdag_runtime):
    return Counter.remote()

@pytest.fixture(scope="module")
def graph(shared):
    return asyncio.run(compile_graph(shared))

async def compile_graph(counter):
    return await asyncdag.compile(lambda amount: counter.add.bind(amount))

async def test_first(graph, request):
    assert await graph.execute(1) == 1
    left["actor"] = Counter.options(name="own").remote(os.path.abspath("farewell"))
    left["graph"] = await compile_graph(left["actor"])
    on_threads = await left["actor"].pid() == os.getpid()
    assert on_threads == (request.config.getoption("asyncdag") == "local")

async def test_what_the_first_made_is_gone_and_the_fixtures_live_on(graph):
    assert os.path.exists("farewell")
    with pytest.raises(asyncdag.ActorDiedError):
        await left["actor"].add(1)
    with pytest.raises(asyncdag.GraphClosedError):
        await left["graph"].execute(1)
    with pytest.raises(ValueError):
        asyncdag.get_actor("own")
    assert await graph.execute(1) == 2

async def test_that_fails_with_work_in_flight(shared):
    actor = Counter.remote(os.path.abspath("failed"))
    hanging = await asyncdag.compile(lambda: [actor.hang.bind(), shared.hang.bind()])
    left["tasks"] = [asyncio.create_task(hanging.execute()), asyncio.create_task(actor.hang())]
    await actor.until_hanging()
    assert False, "as planned"

async def test_after_the_failure(graph):
    assert os.path.exists("failed")
    assert await graph.execute(1) == 3
"""

MODES = {
    "auto": ("", ["-o", "asyncio_mode=auto"]),
    "strict": ("pytestmark = pytest.mark.asyncio", ["-o", "asyncio_mode=strict"]),
    "anyio": (
        "pytestmark = pytest.mark.anyio\n@pytest.fixture\ndef anyio_backend(): return 'asyncio'",
        ["-p", "no:asyncio"],
    ),
}


@pytest.fixture
def run(pytester, monkeypatch):
    """Run a suite in a process of its own, with only the plugins that matter here, as the others are slow to load."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options, launcher=(), stdin=b""):
        if source:
            pytester.makepyfile(test_suite=ACTORS + source)
        loops = "anyio.pytest_plugin" if "no:asyncio" in options else "pytest_asyncio.plugin"
        plugins = [f"-p{name}" for name in ("asyncdag.pytest_plugin", "pytest_timeout", loops)]
        if "no:asyncio" not in options:
            options += ("-o", "asyncio_default_fixture_loop_scope=function")
        command = [sys.executable, *launcher, "-m", "pytest", "-Werror", f"--basetemp={pytester.path / 'temp'}"]
        return pytester.run(*command, *plugins, *options, stdin=stdin, timeout=150)

    return run


LOCAL = ("--asyncdag=local", "-o", "asyncio_mode=auto")


@pytest.mark.parametrize(("mode", "backend"), [*((mode, "local") for mode in MODES), ("auto", None)])
def test_a_tests_actors_and_graphs_end_with_it_and_a_wider_fixtures_live_on(run, mode, backend):
    marks, options = MODES[mode]
    result = run(marks + LIFETIMES, *options, *([f"--asyncdag={backend}"] if backend else []))
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["E * as planned"])


def test_a_test_that_times_out_with_work_in_flight_leaves_the_next_one_unharmed(run):
    source = """
@pytest.fixture
async def hanging(asyncdag_runtime):
    actor = Counter.options(name="own").remote("farewell")
    return await asyncdag.compile(lambda: actor.hang.bind())

@pytest.mark.timeout(0.3, func_only=True)
async def test_hangs(hanging):
    await hanging.execute()

async def test_next(asyncdag_runtime):
    assert os.path.exists("farewell")
    assert await Counter.options(name="own").remote().add(1) == 1
"""
    run(source, *LOCAL).assert_outcomes(passed=1, failed=1)


def test_a_wider_fixture_gets_the_chosen_backend_and_keeps_its_actors_until_its_own_teardown_is_over(run):
    source = """
import pytest_asyncio
pytestmark = pytest.mark.usefixtures("asyncdag_runtime")
left = []

@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def graph():
    left.append(actor := Counter.remote("farewell"))
    graph = await asyncdag.compile(lambda: actor.add.bind(1))
    yield graph
    assert await graph.execute() == 3

@pytest.fixture(scope="module")
def late():
    return Counter.remote()

class TestClass:
    async def test_first(self, graph):
        assert await graph.execute() == 1

    async def test_second(self, graph, request):
        assert await graph.execute() == 2
        assert await request.getfixturevalue("late").add(1) == 1

async def test_after(late):
    assert os.path.exists("farewell")
    assert await late.add(1) == 2
    assert "ray" not in sys.modules
"""
    run(source, *LOCAL).assert_outcomes(passed=3)


def test_a_backend_that_a_fixture_starts_is_used(run):
    source = """
@pytest.fixture(scope="module", autouse=True)
def backend():
    asyncdag.init(local=True)
    yield
    asyncdag.shutdown()

@pytest.mark.parametrize("again", range(2))
async def test_it(asyncdag_runtime, again):
    assert await Counter.options(name="own").remote().pid() == os.getpid()
"""
    run(source, "-o", "asyncio_mode=auto").assert_outcomes(passed=2)


def test_it_loads_by_entry_point_and_starts_nothing_until_it_is_used(pytester):
    pytester.makepyfile("""
        import sys, threading

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("asyncdag")
            assert not {"ray", "uvloop", "opentelemetry", "graphviz"} & set(sys.modules)
            assert not [thread for thread in threading.enumerate() if "asyncdag" in thread.name]
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_an_unknown_backend_is_refused(run):
    result = run("def test_it(asyncdag_runtime): pass", "-o", "asyncdag_backend=dask")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*'dask', but must be 'local' or 'ray'*"])


def test_breakpoints_and_coverage_work_inside_nodes(run, pytester, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # a bare ray.init in another test sets it for good
    source = """
class Debugged(asyncdag.Actor):
    async def stop_here(self, secret):
        breakpoint()
        return secret

    async def covered(self):
        return "covered"

    async def missed(self):
        return "missed"

async def test_it(asyncdag_runtime):
    actor = Debugged.remote()
    assert await Debugged.remote().stop_here(21) == 21
    assert await (await asyncdag.compile(lambda: actor.covered.bind())).execute() == "covered"
"""
    coverage = ("-m", "coverage", "run", "--include=test_suite.py")
    result = run(source, *LOCAL, launcher=coverage, stdin=b"p f'seen {2 * secret}'\ncontinue\n")
    result.assert_outcomes(passed=1)
    assert "seen 42" in result.stdout.str()
    pytester.run(sys.executable, "-m", "coverage", "annotate")
    marks = {
        line[1:].strip(): line[0] for line in (pytester.path / "test_suite.py,cover").read_text().splitlines() if line
    }
    assert (marks['return "covered"'], marks['return "missed"']) == (">", "!")


def test_the_example_suite_passes_under_xdist(run, pytester):
    shutil.copytree(EXAMPLE, pytester.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    run(None, "-pxdist.plugin", "-n2").assert_outcomes(passed=6)
