"""Opening a store, and the errors that leave everything as it was."""

import asyncio
import contextlib
import os
import sqlite3
import traceback

import pytest
from stores import sql

import asyncdag
from asyncdag._store.migrations import MIGRATIONS


async def test_a_new_file_is_private_and_in_wal_mode(tmp_path):
    async with asyncdag.open_store(tmp_path / "store.db") as store:
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
        settings = await store._committer.read(
            lambda database, names: [database.execute(f"PRAGMA {name}") for name in names],
            ["journal_mode", "synchronous"],
        )
    assert settings == [[("wal",)], [(2,)]]


async def test_several_processes_can_make_a_store_at_once(location):
    stores = await asyncio.gather(*[asyncdag.open_store(location) for _ in range(4)])
    await asyncio.gather(*[store.aclose() for store in stores])
    assert sql(location, "SELECT version FROM asyncdag_format") == [(len(MIGRATIONS),)]


async def test_a_missing_folder_is_not_made(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder that does not exist"):
        await asyncdag.open_store(tmp_path / "missing" / "store.db")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("contents", [b"\n", b"notes\n", b"notes\n" * 1000, None], ids=["1", "6", "6000", "database"])
async def test_a_file_that_is_no_store_is_left_as_it_was(tmp_path, contents):
    path = tmp_path / "file"
    if contents is None:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE customers (name)")
    else:
        path.write_bytes(contents)
    before = path.read_bytes()
    with pytest.raises(asyncdag.Error, match="is not an asyncdag store"):
        await asyncdag.open_store(path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], before)


async def test_a_newer_store_is_refused(location):
    await (await asyncdag.open_store(location)).aclose()
    sql(location, "UPDATE asyncdag_format SET version = 99")
    with pytest.raises(asyncdag.Error, match=r"format 99.*Upgrade asyncdag"):
        await asyncdag.open_store(location)
    assert sql(location, "SELECT version FROM asyncdag_format") == [(99,)]


async def test_no_error_shows_a_password(postgresql):
    folder = postgresql.folder
    for url, kind, text in [
        (postgresql.url(password="wrong-secret"), asyncdag.Error, "password authentication failed"),
        (postgresql.url(database="missing"), asyncdag.Error, "does not exist"),
        (f"postgresql://tester:my-secret@/postgres?host={folder}/nowhere", asyncdag.Error, "cannot be opened"),
        (f"postgresql://tester:my%zz-secret@/postgres?host={folder}", ValueError, "URL is not valid"),
        (f"postgresql://tester:my/-secret@/postgres?host={folder}", ValueError, "URL is not valid"),
        ("postgresql://tester:my@-secret@127.0.0.1:1/postgres", ValueError, "URL is not valid"),
        ("mysql://tester:my-secret@/shop", ValueError, "starts with postgresql://"),
        (" postgresql://ann:my-secret@db/shop", ValueError, "starts with postgresql://"),
        ("postgresql:/ann:my-secret@db/shop", ValueError, "starts with postgresql://"),
        ("host=db password=my-secret", ValueError, "starts with postgresql://"),
    ]:
        with pytest.raises(kind, match=text) as raised:
            await asyncdag.open_store(url)
        assert "-secret" not in "".join(traceback.format_exception(raised.value))
        assert raised.value.__context__ is None
    async with asyncdag.open_store(postgresql.new_store()) as store:
        assert "secret" not in repr(store)


@pytest.mark.parametrize("lease", [0, -1, "10", float("nan")])
def test_a_lease_is_a_positive_number(lease):
    with pytest.raises(ValueError, match="lease must be"):
        asyncdag.open_store("store.db", lease=lease)
