import pkgutil

import asyncdag

NAMES = """
    Actor ActorDiedError BrokenStateError CompileError Error Graph GraphClosedError IncrementalIndex LinkLostError
    OverloadedError RecoveryFailed Return batch compile compiled current current_state empty enable_opentelemetry
    get_actor init kill method enable_prometheus open_state persist pool propagate replicas resolve run shutdown stop
    when current_mesh mesh scatter snapshot
    open_store Store DurableGraph Run receive record
"""


def test_the_public_names_are_these_and_no_others():
    assert sorted(asyncdag.__all__) == sorted(NAMES.split())
    assert {name for name in vars(asyncdag) if name[0].isalpha()} - {"pytest_plugin"} == set(asyncdag.__all__)


def test_every_module_but_the_plugin_is_private():
    modules = [module.name for module in pkgutil.iter_modules(asyncdag.__path__)]
    assert [name for name in modules if not name.startswith("_")] == ["pytest_plugin"]


def test_every_public_name_has_a_docstring():
    assert [name for name in asyncdag.__all__ if not getattr(asyncdag, name).__doc__] == []
