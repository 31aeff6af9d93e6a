"""Makes the word `local` in `-k` mean the local backend, so that `pytest -k local` starts no Ray.

Left alone, pytest also finds the word inside names, as in `test_a_node_sees_the_thread_local_that_init_filled[ray]`.
"""

import re

import pytest

_KEYWORD = "backend:local"
_THE_WORD = re.compile(r"(?<![^\s(])local(?![^\s)])", re.IGNORECASE)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.option.keyword = _THE_WORD.sub(_KEYWORD, config.option.keyword)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "local":
            item.extra_keyword_matches.add(_KEYWORD)
