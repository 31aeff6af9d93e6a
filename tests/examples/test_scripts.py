import re

from .programs import output_of


def test_hello_starts_its_own_ray_and_prints_the_vectors():
    assert output_of("examples/hello.py") == "[1, 0, 1]\n[[2, 0, 0], [0, 1, 1]]\n"


def test_nodes_see_the_state_that_init_set(cluster):
    assert output_of("examples/actor_state.py", env=cluster).splitlines() == [
        "threading.local, default loop: 52",
        "ContextVar, default loop: 52",
        "ContextVar, compute loop: 52",
    ]


def test_a_plain_ray_actors_node_sees_its_thread_local(cluster):
    assert output_of("examples/plain_ray_actor.py", env=cluster) == "threading.local, plain Ray actor: 52\n"


def test_a_graph_runs_on_the_loop_and_thread_of_its_group(cluster):
    output = output_of("examples/named_group.py", env=cluster)
    default, compute, direct = re.findall(r"group (\w+), (.+), loop (\w+)", output)
    assert default[:2] == ("None", "the thread of __init__")
    assert compute[:2] == ("compute", "another thread")
    assert compute[2] == direct[2] != default[2]


def test_an_unknown_group_is_refused_and_the_actor_serves_on(cluster):
    before, *error, after = output_of("examples/unknown_group.py", env=cluster).splitlines()
    assert (before, after) == ("before: 1", "after: 2")
    assert re.match(r"CompileError: Counter.add .*'nonexistent'.*'compute' and 'io'", error[0])
