"""A private PostgreSQL server for a test or a benchmark, which can be killed and started again."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import psycopg

_START_SECONDS = 60


class PostgresServer:
    """Runs within its `with` block, on a loopback port of its own, and leaves nothing behind.

    Its folder is in `parent`, or else a temporary one. `settings` are the server's. With
    `fsync="off"` its commits still survive a `kill`.
    """

    def __init__(self, parent: Path | None = None, **settings: object) -> None:
        self._parent = parent
        self._settings = {"unix_socket_directories": "", "shared_buffers": "32MB", **settings}
        self.password = secrets.token_hex(12)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres"

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="layerknn-postgres-", dir=self._parent))
        (self.folder / "password").write_text(self.password)
        if os.getuid() == 0:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        options = "-U tester -A md5 --pwfile password -E UTF8 --no-locale --no-sync -D data"
        if self._run("initdb", *options.split()).wait():
            raise RuntimeError(self.log)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        # Unlike a kill, this frees its shared memory.
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.folder)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def journal(self) -> str:
        """The URL of a journal that does not exist yet."""
        return f"{self.url}?schema=journal_{secrets.token_hex(6)}"

    def start(self) -> None:
        """Returns when it takes connections."""
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self._settings}
        arguments = ["-D", "data", *(f"--{name}={value}" for name, value in settings.items())]
        self._process, end = self._run("postgres", *arguments), time.monotonic() + _START_SECONDS
        while time.monotonic() < end:
            with suppress(psycopg.OperationalError), psycopg.connect(self.url):
                return
            time.sleep(0.05)
            # It gives up while the processes that were killed still hold their shared memory.
            if self._process.poll() is not None:
                self._process = self._run("postgres", *arguments)
        self.kill()
        raise RuntimeError(self.log)

    def kill(self) -> None:
        """Ends all of its processes with SIGKILL."""
        self.signal(signal.SIGKILL)
        self._process.wait()

    def signal(self, number: int) -> None:
        """Sends this to all of its processes, each of which has a process group of its own."""
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)  # So that it starts no further one.
            for child in psutil.Process(self._process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
            self._process.send_signal(number)

    def _run(self, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
        # Debian keeps these off the PATH.
        folders = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
        if not (found := shutil.which(program, path=os.pathsep.join(folders + os.get_exec_path()))):
            raise RuntimeError("PostgreSQL is not installed. Run: make programs")
        # It refuses to run as root.
        user: dict[str, Any] = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}
        with (self.folder / "log").open("ab") as log:
            command = [found, *arguments]
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **user)
