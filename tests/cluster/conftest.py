"""One cluster for the whole folder. The tests run on its node "head"; "left" and "right" are the others."""

import pytest

import asyncdag

from .nodes import on, open_cluster


@pytest.fixture(scope="package")
def cluster():
    with open_cluster("head", "left", "right") as cluster:
        asyncdag.init(address=cluster.address)
        yield cluster
        asyncdag.shutdown()


@pytest.fixture(scope="package")
def near(cluster):
    return on("head").remote("near")


@pytest.fixture(scope="package")
def left(cluster):
    return on("left").remote("left")


@pytest.fixture(scope="package")
def right(cluster):
    return on("right").remote("right")
