import contextlib
import io
import os
import pathlib
import sys
import time

import pandas as pd
import psutil
import pytest

from .programs import output_of, run, start

TOOL = "examples/incremental_index.py"


@pytest.fixture
def files(tmp_path):
    """Files of uneven lengths. The first is the slowest, one has no rows, and one has no price over 4."""
    paths = []
    for number, length in enumerate([20_000, 7, 0, 3, 12, 250, 9, 31]):
        paths.append(tmp_path / f"part {number}.csv")
        notes = [f'café, "{number}"\nrow {row}' for row in range(length)]
        pd.DataFrame({"note": notes, "price": [row % 10 for row in range(length)]}).to_csv(paths[-1], index=False)
    return paths


def assert_is_concatenation(csv, paths, where="price >= 0", head=None):
    expected = pd.concat([pd.read_csv(path).query(where) for path in paths], ignore_index=True).iloc[:head]
    pd.testing.assert_frame_equal(pd.read_csv(csv, index_col="row"), expected.infer_objects().rename_axis("row"))


def test_the_result_is_the_concatenation_of_the_filtered_files(cluster, files, tmp_path):
    output = tmp_path / "out.csv"
    result = run(TOOL, *files, "--where", "price > 4", "--readers", 2, "--output", output, env=cluster)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert_is_concatenation(output, files, "price > 4")
    assert "8/8" in result.stderr


def test_without_files_it_numbers_samples(cluster):
    table = pd.read_csv(io.StringIO(output_of(TOOL, "--where", "item == 'tea'", "--readers", 1, env=cluster)))
    assert list(table["row"]) == list(range(len(table)))
    assert set(table["item"]) == {"tea"}
    assert list(table["month"].unique()) == list(range(1, 13))


def test_head_reads_only_the_files_that_it_needs_and_those_in_flight(cluster, files, tmp_path):
    # Two files hold the rows, and one reader has one more in flight. Opening a pipe with no writer would never end.
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    paths = [files[1], files[4], files[5], *[pipe] * 20]
    result = run(TOOL, *paths, "--where", "price > 4", "--head", 5, "--readers", 1, env=cluster)
    assert result.returncode == 0, result.stderr
    assert_is_concatenation(io.StringIO(result.stdout), paths[:2], "price > 4", head=5)
    assert "2/23" in result.stderr


def test_a_file_that_cannot_be_read_ends_the_run_with_its_name(cluster, files, tmp_path):
    files[1].write_text("Prices in May\nnote,price\ntea,3\n")
    result = run(TOOL, *files, "--readers", 2, "--output", tmp_path / "out.csv", env=cluster)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Cannot read {files[1]}: ")
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out.csv").exists()


def test_each_file_may_have_its_own_separator(cluster, tmp_path):
    paths = []
    for number, separator in enumerate([",", ";", "\t", ", ", "; "]):
        rows = [["item name", "price"], ['"tea, green; loose"', "3"], ["cocoa", "7.5"]]
        paths.append(tmp_path / f"{number}.csv")
        paths[-1].write_text("".join(separator.join(row) + "\n" for row in rows), encoding="utf-8-sig")
    table = pd.read_csv(io.StringIO(output_of(TOOL, *paths, "--where", "price < 4", "--readers", 1, env=cluster)))
    assert table.to_dict("list") == {"row": [*range(5)], "item name": ["tea, green; loose"] * 5, "price": [3] * 5}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("first name\nAnna Lena\n", {"first name": ["Anna Lena"]}),
        ("\nid,the 'best' score\n1,2\n", {"id": [1], "the 'best' score": [2]}),
        ("item;price, net;count\ntea;1,5;2\n", {"item": ["tea"], "price, net": ["1,5"], "count": [2]}),
    ],
    ids=["one column", "a quoted word", "a comma in a name"],
)
def test_a_header_is_split_only_at_its_separator(cluster, tmp_path, text, columns):
    (path := tmp_path / "table.csv").write_text(text)
    table = pd.read_csv(io.StringIO(output_of(TOOL, path, "--readers", 1, env=cluster)))
    assert table.to_dict("list") == {"row": [0], **columns}


def test_a_filter_that_does_not_fit_names_the_file_and_its_columns(cluster, tmp_path):
    (path := tmp_path / "euros.csv").write_bytes("café;cost\ntea;3\n".encode("cp1252"))
    result = run(TOOL, path, "--sep", ";", "--encoding", "cp1252", "--where", "price > 4", env=cluster)
    assert result.returncode == 1
    assert f"Cannot filter {path}, whose columns are 'café' (" in result.stderr
    assert "'cost' (int64): name 'price' is not defined" in result.stderr


def process_reading(path):
    while True:  # its descriptor appears just after the writer's `open` returns
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError):
                if any(link.readlink() == path for link in pathlib.Path(f"/proc/{process.pid}/fd").iterdir()):
                    return process
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the reader through /proc")
def test_the_index_is_right_when_a_reader_is_killed(cluster, files, tmp_path):
    # A pipe in place of a file holds its reader in the middle of the run, with later files waiting for its length.
    held, output = files[3], tmp_path / "out.csv"
    real = held.rename(tmp_path / "real.csv")
    os.mkfifo(held)
    with start(TOOL, *files, "--readers", 2, "--output", output, env=cluster) as program, held.open("w"):
        reader = process_reading(held)
        real.replace(held)
        reader.kill()
        assert program.wait() == 0, program.output
    assert_is_concatenation(output, files)
