"""Runs a function in a process of its own at a low priority. That process is this module.

A thread would take turns with the model's at the interpreter's lock, and its memory would stay.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from layerknn.core.errors import Error

_GLANCE_SECONDS = 0.2
T = TypeVar("T")


def call(function: Callable[..., T], arguments: tuple[Any, ...], goes_on: Callable[[], bool]) -> T:
    """`goes_on` is asked several times a second, and the process is killed if it says no."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None
        # Other users can read a program's arguments, and a journal's URL may have a password.
        pickle.dump((function, arguments), process.stdin)
        while True:
            try:
                reply = process.communicate(timeout=_GLANCE_SECONDS)[0]
                break
            except subprocess.TimeoutExpired:
                if not goes_on():
                    process.kill()
    if process.returncode:
        raise Error(f"Its process has ended with status {process.returncode}.")
    if isinstance(found := pickle.loads(reply), Error):
        raise found
    return found


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which ends this.
    if hasattr(os, "nice"):
        os.nice(10)
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        found = function(*arguments)
    except Error as error:
        found = Error(str(error))
    # Unlike the interpreter's last flush, this fails without a word if the server has been killed.
    with suppress(BrokenPipeError), reply:
        pickle.dump(found, reply)


if __name__ == "__main__":
    _main()
