"""A script's own modules, on workers that lack the script's folder."""

import textwrap

import pytest
from backends.watching import Program

FILES = {
    "shapes/__init__.py": "",
    "shapes/points.py": """
        import dataclasses

        @dataclasses.dataclass
        class Point:
            x: int
    """,
    "movers.py": """
        import multiprocessing, threading

        import asyncdag
        from shapes.points import Point

        LOCK = threading.Lock()

        def negate(x):
            return -x

        class Mover(asyncdag.Actor, num_cpus=0, resources={"left": 1}):
            def __init__(self, start=None):
                assert start in (None, Point(0)), start

            async def move(self, point):
                with LOCK:
                    return Point(point.x + 1)

            async def echo(self, value):
                return value

            def negate_in_a_new_interpreter(self, x):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    return pool.apply_async(negate, [x]).get(60)
    """,
    "late.py": "class Late: ...",
    "../movers/weights.txt": "A folder of data, with a module's name.",
    "main.py": """
        import asyncio, functools, os, pathlib, sys

        import asyncdag
        from movers import Mover
        from shapes.points import Point

        @functools.lru_cache
        def one():
            return 1

        async def main():
            if sys.argv[1] == "working_dir":
                asyncdag.init(runtime_env={"working_dir": "."})
            else:
                asyncdag.init()
                await Mover.options(resources={"head": 1}).remote().echo(None)
                (folder := pathlib.Path(__file__).parent).rename("out of reach")
            mover = Mover.remote()
            print("moved", await mover.move(Point(1)) == Point(2))
            assert await Mover.remote(mover.move.remote(Point(-1))).echo("started") == "started"
            if sys.argv[1] == "working_dir":
                assert await mover.negate_in_a_new_interpreter(1) == -1
            else:
                os.rename("out of reach", folder)
            assert (await mover.echo(lambda: one()))() == 1
            from late import Late

            print("late", type(await mover.echo(Late())) is Late)

        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("lack", ["working_dir", "another node"])
def test_the_modules_beside_a_script_reach_its_actors(cluster, tmp_path, lack):
    for name, source in FILES.items():
        (path := tmp_path / "scripts" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(textwrap.dedent(source))
    if lack == "working_dir":
        (tmp_path / "late.py").write_text("raise ImportError('This is not the one that the script imports.')")
    with Program(tmp_path / "scripts" / "main.py", tmp_path, lack, RAY_ADDRESS=cluster.address) as program:
        assert program.finish().splitlines() == ["moved True", "late True"]
