"""What every package of tests shares."""

import compileall
import faulthandler
import gc
import importlib.machinery
import os
import pathlib
import re
import sys
import uuid

import pytest

import asyncdag

_KEYWORD = "backend:local"
_INCLUDE = re.compile(r'^include "(.+)"$', re.MULTILINE)
_THE_WORD = re.compile(r"(?<![^\s(])local(?![^\s)])", re.IGNORECASE)
_SLOW_FOLDERS = ("mesh", "contract", "cluster", "examples", "pool", "backends", "semantics", "everyday", "stress")
"""Those whose tests take minutes, slowest first."""
_STDERR = pytest.StashKey[int]()

# These modules check on behalf of tests. Unless pytest rewrites them, their failed assertions show no values.
pytest.register_assert_rewrite("backends.printed", "cli.command", "examples.programs", "stores")


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Have a crash print every thread's stack. Ray replaces the handlers of fatal signals, and later removes them."""
    faulthandler.disable()
    faulthandler.enable(item.config.stash[_STDERR])


def pytest_report_header():
    return f"asyncdag: {'compiled' if asyncdag.compiled else 'interpreted'}"


def pytest_sessionstart():
    """Refuse to test an extension that is older than its source."""
    suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
    for extension in pathlib.Path(asyncdag.__file__).parent.rglob(f"*{suffix}") if asyncdag.compiled else ():
        stem = extension.with_name(extension.name.removesuffix(suffix))
        if (pyx := stem.with_suffix(".pyx")).exists():
            sources = [pyx, *(pyx.parent / name for name in _INCLUDE.findall(pyx.read_text()))]
        else:
            sources = [stem.with_suffix(".py"), stem.with_suffix(".pxd")]
        for source in sources:
            if not source.exists() or source.stat().st_mtime >= extension.stat().st_mtime + 1:
                raise pytest.UsageError(f"{source} has changed since it was compiled. Run `make`.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Save the bytecode of the package and of the tests, even under `PYTHONDONTWRITEBYTECODE`.

    Otherwise each of Ray's workers compiles the package, and takes half as long again to start.
    """
    compileall.compile_dir(pathlib.Path(asyncdag.__file__).parent, quiet=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Make the word `local` in `-k` mean the local backend, so that `pytest -k local` starts no Ray.

    Left alone, pytest also finds it inside names, as in `test_a_node_sees_the_thread_local_that_init_filled[ray]`.
    """
    config.option.keyword = _THE_WORD.sub(_KEYWORD, config.option.keyword)
    for item in items:
        backend = _backend_of(item)
        if config.pluginmanager.hasplugin("xdist"):  # One worker runs all the tests that share a backend.
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.relative_to(config.rootpath)}-{backend}"))
        if backend == "local":
            item.extra_keyword_matches.add(_KEYWORD)
        if asyncdag.compiled and item.get_closest_marker("interpreted"):
            item.add_marker(pytest.mark.skip(reason="patches or traces code that is compiled"))
    yield
    if hasattr(config, "workerinput"):  # xdist's workers end together only if the slow folders are begun first.
        items.sort(key=_rank_by_time)


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _rank_by_time(item):
    folder = item.path.relative_to(item.config.rootpath).parts[1]
    return _backend_of(item) == "local", _SLOW_FOLDERS.index(folder) if folder in _SLOW_FOLDERS else len(_SLOW_FOLDERS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape the lone surrogates that some tests log, as xdist's workers cannot send them."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="module", autouse=True)
def _freeze_the_heap():
    """Hide what exists before a file's tests from the collector, or each collection would examine every library."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _thaw_for_hypothesis(request):
    """Hypothesis warns unless `gc.get_referrers` can find what holds its own random generator."""
    if getattr(request.function, "is_hypothesis_test", False):
        gc.unfreeze()


def pytest_sessionfinish():
    """Let pytest's last collection, which reports unclosed resources, examine everything."""
    gc.unfreeze()


@pytest.fixture
def whole_heap():
    """Let `gc.get_objects` and `gc.get_referrers` find the objects that are older than this file's first test."""
    gc.unfreeze()


@pytest.fixture
def key():
    """A name of this test's own, for logs and gates on the shared actors."""
    return uuid.uuid4().hex


@pytest.fixture
def on_ray(backend):
    if backend != "ray":
        pytest.skip("has no meaning on the local backend")


@pytest.fixture(scope="session")
def postgresql():
    import postgres

    with postgres.running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """Where a new store can be opened, of each kind in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgresql").new_store()
