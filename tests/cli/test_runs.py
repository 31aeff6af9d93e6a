"""`asyncdag runs`, on both kinds of store."""

import asyncio
import json
import shutil

import pytest
from durable.formats.format_1 import STORE
from stores import until_status

import asyncdag
from asyncdag._cli.main import main


@pytest.fixture
def kept(tmp_path):
    return str(shutil.copy(STORE, tmp_path))


def test_runs_are_listed_by_status_and_the_store_is_left_as_it_was(kept, capsys):
    assert main(["runs", kept]) == 0
    text = capsys.readouterr().out
    for expected in ("OverloadedError: busy", "now has other arguments", "the message 'go'", "Waits for a process"):
        assert expected in text
    assert main(["runs", kept, "--status", "waiting", "--limit", "1"]) == 0
    assert "2 earlier runs" in capsys.readouterr().out
    assert main(["runs", kept, "running", "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["steps"], run["items"], run["history"][0]["kind"]) == (["Shop.slow"], 3, "start")
    with open(kept, "rb") as file:
        assert file.read() == STORE.read_bytes()


def test_a_run_shows_its_history_and_what_it_waits_for_but_no_value(location, capsys):
    id = "[red]\x1b[2J"

    async def refund(secret):
        await asyncdag.record(str, secret)
        await asyncio.wait_for(asyncdag.receive("approval"), 1e15)

    async def start():
        async with asyncdag.open_store(location) as store, asyncdag.compile(refund, store=store) as graph:
            await until_status(await graph.start(id, "classified"), "waiting")

    asyncdag.init(local=True)
    try:
        asyncio.run(start())
    finally:
        asyncdag.shutdown()
    assert main(["runs", location]) == main(["runs", location, id]) == 0
    text = capsys.readouterr().out
    assert "Waits for the message 'approval', or a timer at" in text
    assert "record(str)" in text and "[red]" in text
    assert "\x1b" not in text and "classified" not in text


def test_mistakes_are_one_line_and_make_no_store(kept, tmp_path, postgresql, capsys):
    (tmp_path / "empty").touch()
    for arguments, message in [
        ([str(tmp_path / "missing.db")], "There is no store at"),
        ([str(tmp_path / "empty")], "is not an asyncdag store"),
        ([postgresql.new_store()], "is not an asyncdag store"),
        ([postgresql.url(password="wrong")], "password authentication failed"),
        ([kept, "nobody"], "no such run"),
        ([kept, "--limit", "0"], "above 0"),
    ]:
        assert main(["runs", *arguments]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
    assert not (tmp_path / "missing.db").exists()
