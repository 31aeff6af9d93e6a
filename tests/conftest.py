"""What every package of tests shares."""

import re
import uuid

import pytest

_KEYWORD = "backend:local"
_THE_WORD = re.compile(r"(?<![^\s(])local(?![^\s)])", re.IGNORECASE)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Make the word `local` in `-k` mean the local backend, so that `pytest -k local` starts no Ray.

    Left alone, pytest also finds it inside names, as in `test_a_node_sees_the_thread_local_that_init_filled[ray]`.
    """
    config.option.keyword = _THE_WORD.sub(_KEYWORD, config.option.keyword)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "local":
            item.extra_keyword_matches.add(_KEYWORD)


@pytest.fixture
def key():
    """A name of this test's own, for logs and gates on the shared actors."""
    return uuid.uuid4().hex


@pytest.fixture
def on_ray(backend):
    if backend != "ray":
        pytest.skip("has no meaning on the local backend")
