"""The command, where there is no Ray to look at."""

import importlib.metadata
import socket
import subprocess
import sys
import tomllib

import pytest

from asyncdag._backends.ray import private
from asyncdag._cli.main import main

from .command import error, run
from .conftest import TESTS


def test_the_console_script_is_declared():
    scripts = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["scripts"]
    assert importlib.metadata.EntryPoint("asyncdag", scripts["asyncdag"], "console_scripts").load() is main


def test_the_version_is_printed():
    assert run("--version").stdout == f"asyncdag {importlib.metadata.version('asyncdag')}\n"


def test_with_no_arguments_it_prints_help_and_imports_no_ray():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "asyncdag"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in ("actors", "calls", "top"))
    assert {"rich", "ray"} & set(done.stderr.split()) == {"rich"}


@pytest.mark.parametrize("option", ["--interval=0", "--interval=nan", "--timeout=soon", "--count=0", "--count=1.5"])
def test_a_bad_number_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["top", option])
    assert "above 0" in capsys.readouterr().err


@pytest.mark.parametrize("address", ["6379", "ray://127.0.0.1:10001", "127.0.0.1:99999", "two\nlines"])
def test_what_is_no_address_is_refused(address, capsys):
    assert main(["actors", "--address", address]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "that is not a host and a port" in line


def test_a_closed_port_is_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "the connection was refused" in error("calls", "--address", f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_server_that_is_not_ray_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert "does not answer as a Ray head does" in error("calls", "--address", address, RAY_AUTH_TOKEN="any")


@pytest.mark.parametrize(("listening", "message"), [(0, "No Ray is running"), (2, "Several Rays are running")])
def test_without_an_address_there_must_be_one_ray_that_answers(listening, message, monkeypatch, capsys):
    with socket.socket() as first, socket.socket() as second:
        for number, server in enumerate([first, second]):
            server.bind(("127.0.0.1", 0))
            if number < listening:
                server.listen()
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
        monkeypatch.setattr(private, "local_addresses", lambda: addresses)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        assert main(["calls"]) == 1
    assert message in capsys.readouterr().err
