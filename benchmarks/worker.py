"""One contender's process: `python -m benchmarks.worker OUTPUT CONTENDER ROW...` writes a JSON line for each row."""

import faulthandler
import gc
import json
import pkgutil
import sys
import time
from typing import TextIO

import uvloop

from benchmarks.suites import CONTENDERS, ROWS


async def main(output: TextIO, name: str, rows: list[str]) -> None:
    # A watchdog thread, since a hung contender may never give its loop back.
    faulthandler.dump_traceback_later(60, exit=True)
    contender = pkgutil.resolve_name(f"benchmarks.contenders.{CONTENDERS[name].source}")()
    await contender.start()
    for row in map(ROWS.get, rows):
        faulthandler.dump_traceback_later(row.limit, exit=True)
        gc.collect()
        figures = await getattr(contender, row.method)(*row.args)
        print(json.dumps(figures), file=output, flush=True)
        print(time.strftime("%T"), row.title, figures, flush=True)
    faulthandler.dump_traceback_later(20, exit=True)
    await contender.stop()


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        uvloop.run(main(file, sys.argv[2], sys.argv[3:]))
