"""A PostgreSQL server of one's own, on a Unix socket, for tests, the chaos run and benchmarks."""

import contextlib
import glob
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import psycopg

PASSWORD = "hunter2-secret"


def _programs():
    folders = [f"{sys.prefix}/postgresql/bin", os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")]
    if (initdb := shutil.which("initdb", path=os.pathsep.join(folders))) is None:
        raise RuntimeError("PostgreSQL's initdb was not found. `make test` installs it.")
    return pathlib.Path(initdb).resolve().parent


class Server:
    def __init__(self, folder, fsync):
        self.folder = pathlib.Path(folder)
        self._fsync = "on" if fsync else "off"  # Without it, only a crash of the machine loses anything.
        self._user = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}  # It refuses to run as root.
        if self._user:
            shutil.chown(folder, "nobody")
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["--no-sync", "--no-locale", "-E", "UTF8", "-U", "tester", "-A", "scram-sha-256", "--pwfile=password"]
        command = [_programs() / "initdb", *options, "data"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **self._user)

    def url(self, database="postgres", password=PASSWORD):
        return f"postgresql://tester:{password}@/{database}?host={self.folder}"

    def new_store(self):
        """Return the URL of an empty schema."""
        schema = f"store_{uuid.uuid4().hex}"
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url()}&options=-csearch_path%3D{schema}"

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def start(self):
        options = ["-D", "data", "-k", self.folder, "-c", "listen_addresses=", "-c", f"fsync={self._fsync}"]
        with open(self.folder / "log", "a") as log:
            command = [_programs() / "postgres", *options]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self._user)
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            assert self._process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.02)

    def stop(self):
        """Stop as in a crash: no transaction is finished, and the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


@contextlib.contextmanager
def running(fsync=False):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, fsync)
        server.start()
        try:
            yield server
        finally:
            server.stop()
