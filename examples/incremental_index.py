"""Read CSV files in parallel, filter their rows, and give each row its number in the whole.

No file's length is known in advance. Each reader tells a shared `IncrementalIndex` how many rows it kept, and learns
how many the files before it kept. The result is that of `pandas.concat(..., ignore_index=True)` on the filtered files.

Before you use the program on your own files, note that:

- The first line of each file must be the header. A row of totals is treated like any other row.
- pandas infers each column's type, so `007` comes out as `7`. Spaces after a separator are skipped.
- A file that cannot be read or filtered ends the program, which prints the file's name and exits with status 1.
- `--head` reads only the files that it needs, and those in flight: at most two for each reader. A file that was in
  flight but not needed can also end the program.
- The program warns about a file whose columns differ from those of the first file.
- The result must fit in memory. A terminal gets its first and last rows, and a pipe or a file gets CSV in UTF-8.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import asyncdag


class BadFile(Exception):
    pass


class Reader(asyncdag.Actor, max_concurrency=1, max_restarts=3):
    def __init__(self, where: str | None, sep: str | None, encoding: str) -> None:
        self.where, self.sep, self.encoding = where, sep, encoding
        # With more fields in a row than in the header, pandas would drop the rest and only warn.
        warnings.simplefilter("error", pd.errors.ParserWarning)

    async def read(self, position: int, path: Path) -> pd.DataFrame:
        frame = await asyncio.to_thread(self._load, path)
        index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
        start = await index.offset(position, len(frame))  # the reader takes its next file while this waits
        return frame.set_axis(pd.RangeIndex(start, start + len(frame), name="row"))

    def _parse(self, path: Path) -> pd.DataFrame:
        read = functools.partial(pd.read_csv, path, skipinitialspace=True, encoding=self.encoding, index_col=False)
        if self.sep is not None:
            return read(sep=self.sep)
        if not path.is_file():  # a pipe cannot be read twice
            return read(sep=None, engine="python")
        # `sep=None` is slow, and splits on a letter or a space if the header has one column, or a quoted word.
        columns, _, sep = max((len(read(sep=sep, nrows=0).columns), sep != ",", sep) for sep in ",;\t")
        return read(sep=sep if columns > 1 else ",")

    def _load(self, path: Path) -> pd.DataFrame:
        try:
            frame = self._parse(path)
        except Exception as error:
            raise BadFile(f"Cannot read {path}: {str(error).strip()}") from error
        if self.where is None:
            return frame
        try:
            keep = frame.eval(self.where)
            if not isinstance(keep, pd.Series) or not pd.api.types.is_bool_dtype(keep):
                raise ValueError("--where must be true or false for each row, as in 'price > 10'")
        except Exception as error:
            columns = ", ".join(f"{name!r} ({dtype})" for name, dtype in frame.dtypes.items())
            raise BadFile(f"Cannot filter {path}, whose columns are {columns}: {error}") from error
        return frame[keep]


async def read_all(paths: list[Path], options: argparse.Namespace) -> pd.DataFrame:
    count = min(options.readers, len(paths))
    readers = asyncdag.pool(Reader.remote(options.where, options.sep, options.encoding) for _ in range(count))
    frames: list[pd.DataFrame] = []

    def number_rows(job):
        return readers.read.bind(position=job[0], path=job[1])

    # One `map` is one scope, so its executions share the index. It takes a file only when there is room for one.
    async with (
        asyncdag.compile(number_rows, retries=3) as graph,
        graph.map(enumerate(paths), concurrency=2 * count) as results,
    ):
        with tqdm(total=len(paths), unit="file") as progress:
            async for frame in results:
                if frames and set(frame.columns) != set(frames[0].columns):
                    warning = f"{paths[len(frames)]} has the columns {list(frame.columns)}, unlike {paths[0]}."
                    progress.write(f"Warning: {warning}", file=sys.stderr)
                frames.append(frame)
                rows = frame.index.stop
                progress.set_postfix_str(f"{rows:,} rows", refresh=False)
                progress.update()
                if options.head is not None and rows >= options.head:
                    break
    return pd.concat(frames).iloc[: options.head]


def write_samples(folder: Path) -> list[Path]:
    random = np.random.default_rng(0)
    paths = [folder / f"sales-{month:02}.csv" for month in range(1, 13)]
    for month, path in enumerate(paths, start=1):
        rows = random.integers(1_000, 5_000)
        items, prices = random.choice(["tea", "coffee", "cocoa"], rows), random.uniform(1, 20, rows).round(2)
        pd.DataFrame({"month": month, "item": items, "price": prices}).to_csv(path, index=False)
    return paths


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="CSV files, in order (default: twelve sample files)")
    add("--where", metavar="CONDITION", help="keep the rows where this pandas expression holds, e.g. 'price > 10'")
    add("--head", type=positive, metavar="N", help="stop when there are N rows")
    add("-o", "--output", type=Path, metavar="FILE", help="write the result here (default: standard output)")
    add("--readers", type=positive, default=min(4, os.cpu_count() or 1), metavar="N", help="default: %(default)s")
    add("--sep", help="the field separator (default: a comma, semicolon or tab, by each file's header)")
    add("--encoding", default="utf-8-sig", help="the files' encoding (default: UTF-8)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with contextlib.ExitStack() as stack:
        paths = options.files or write_samples(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        try:
            table = asyncdag.run(read_all([path.absolute() for path in paths], options))
        except (BadFile, asyncdag.Error) as error:
            sys.exit(str(error))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when piped into `head`
    try:
        if options.output is None and sys.stdout.isatty():
            print(table)  # its first and last rows
        else:
            table.to_csv(options.output or sys.stdout.buffer)
    except OSError as error:
        sys.exit(f"Cannot write {options.output or 'the result'}: {error}")


if __name__ == "__main__":
    main()
