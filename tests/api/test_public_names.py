import pkgutil
import subprocess
import sys

import asyncdag

NAMES = """
    Actor ActorDiedError BrokenStateError CompileError Error Graph GraphClosedError IncrementalIndex LinkLostError
    OverloadedError RecoveryFailed Return batch compile compiled current current_state empty enable_opentelemetry
    get_actor init kill method enable_prometheus open_state persist pool propagate replicas resolve run shutdown stop
    when current_mesh mesh scatter snapshot
    open_store Store DurableGraph Run receive record keyed KeyedActors
"""


def test_the_public_names_are_these_and_no_others():
    assert sorted(asyncdag.__all__) == sorted(NAMES.split())
    assert {name for name in dir(asyncdag) if name[0].isalpha()} - {"pytest_plugin"} == set(asyncdag.__all__)


WITHOUT_A_STORE = """
import asyncio, sys
import asyncdag

class Echo(asyncdag.Actor):
    async def echo(self, x):
        return x

async def main():
    echo = Echo.remote()

    async def awaiting(x):
        return await echo.echo.bind(x)

    for function in (awaiting, lambda x: echo.echo.bind(x)):
        async with asyncdag.compile(function) as graph:
            assert await graph.execute(1) == 1

asyncdag.init(local=True)
asyncio.run(main())
asyncdag.shutdown()
print(*sys.modules)
"""


def test_a_program_without_a_store_loads_neither_durable_runs_nor_the_command():
    output = subprocess.run([sys.executable, "-c", WITHOUT_A_STORE], capture_output=True, text=True, check=True).stdout
    unwanted = "asyncdag._store", "asyncdag._durable", "asyncdag._keyed", "asyncdag._cli", "rich", "psycopg", "sqlite3"
    assert "asyncdag._engine" in output.split()
    assert [name for name in output.split() if name.startswith(unwanted)] == []


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(asyncdag, "open_shop")


def test_every_module_but_the_plugin_is_private():
    modules = [module.name for module in pkgutil.iter_modules(asyncdag.__path__)]
    assert [name for name in modules if not name.startswith("_")] == ["pytest_plugin"]


def test_every_public_name_has_a_docstring():
    assert [name for name in asyncdag.__all__ if not getattr(asyncdag, name).__doc__] == []
