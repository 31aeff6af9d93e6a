import time

import pytest

import asyncdag


async def aiterate(items):
    for item in items:
        yield item


@pytest.mark.parametrize("kind", [iter, aiterate])
async def test_results_overlap_with_the_reading_of_an_iterator_that_blocks(worker, kind):
    window, results = 2000, []

    def inputs():
        for number in range(window):
            if results:
                return
            time.sleep(0.002)  # the work of making an input
            yield number

    async with asyncdag.compile(lambda x: worker.echo.bind(x)) as graph:
        async for result in graph.map(kind(inputs()), concurrency=window):
            results.append(result)
    assert results == list(range(len(results)))
    assert 0 < len(results) < window
