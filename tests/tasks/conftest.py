"""What depends on the version of asyncio or of the interpreter. Each test runs on both backends."""

from sessions import backend_fixture, worker_fixture

backend = backend_fixture("local", "ray", num_cpus=8)
a, b = map(worker_fixture, "ab")
