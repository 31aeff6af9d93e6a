"""A script's own modules, on workers that lack the script's folder."""

import textwrap

import pytest
from process.watching import Program

FILES = {
    "shapes/__init__.py": "",
    "shapes/points.py": """
        import dataclasses

        @dataclasses.dataclass
        class Point:
            x: int
    """,
    "movers.py": """
        import threading

        import asyncdag
        from shapes.points import Point

        LOCK = threading.Lock()

        class Mover(asyncdag.Actor, num_cpus=0, resources={"left": 1}):
            async def move(self, point):
                with LOCK:
                    return Point(point.x + 1)

            async def echo(self, value):
                return value
    """,
    "late.py": "class Late: ...",
    "main.py": """
        import asyncio, os, pathlib, sys

        import asyncdag
        from movers import Mover
        from shapes.points import Point

        async def main():
            if sys.argv[1] == "working_dir":
                asyncdag.init(runtime_env={"working_dir": "."})
            else:
                asyncdag.init()
                await Mover.options(resources={"head": 1}).remote().echo(None)
                (folder := pathlib.Path(__file__).parent).rename("out of reach")
            mover = Mover.remote()
            print("moved", await mover.move(Point(1)) == Point(2))
            if sys.argv[1] != "working_dir":
                os.rename("out of reach", folder)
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
    with Program(tmp_path / "scripts" / "main.py", tmp_path, lack, RAY_ADDRESS=cluster.address) as program:
        assert program.finish().splitlines() == ["moved True", "late True"]
