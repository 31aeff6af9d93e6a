"""Runs every test here on both backends."""

from sessions import backend_fixture, worker_fixture

backend = backend_fixture("local", "ray", num_cpus=8)
a, b = map(worker_fixture, "ab")
