"""What actors on another node print just before the program ends is shown."""

from backends.conftest import PROGRAMS
from backends.printed import ENVIRONMENT, check_shows_everything_once
from backends.watching import Program


def test_the_last_output_of_another_node_is_shown(cluster, tmp_path):
    arguments = PROGRAMS / "printing.py", tmp_path, "asyncdag.run", "left"
    with Program(*arguments, RAY_ADDRESS=cluster.address, **ENVIRONMENT) as program:
        check_shows_everything_once(program)
