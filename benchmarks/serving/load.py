"""Starts a server, and sends it requests from a client that leaves the processor to the server."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import psutil

TOKEN = secrets.token_hex(24)
_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass(frozen=True)
class Load:
    """The `latencies` of some requests by their status, and the server's processor time."""

    latencies: dict[int, list[float]]
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    def load(self, inputs: Iterator[Any], clients: int, seconds: float = float("inf")) -> Load:
        """Each client sends one input after the other, until the time or the inputs are up."""
        latencies: dict[int, list[float]] = defaultdict(list)

        async def together() -> tuple[float, float]:
            lines = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(clients)]
            began, cpu = time.perf_counter(), self._cpu_seconds()
            due = takewhile(lambda _: time.perf_counter() - began < seconds, inputs)
            await asyncio.gather(*(_send(*line, due, latencies) for line in lines))
            return time.perf_counter() - began, self._cpu_seconds() - cpu

        return Load(latencies, *asyncio.run(together()))

    def _cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


async def _send(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    inputs: Iterator[Any],
    latencies: dict[int, list[float]],
) -> None:
    head = (
        f"POST /v1/assess HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n"
        "content-type: application/json\r\ncontent-length: "
    )
    for one in inputs:
        body, began = json.dumps({"inputs": [one]}), time.perf_counter()
        writer.write(f"{head}{len(body)}\r\n\r\n{body}".encode())
        headers = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(_LENGTH.findall(headers)[0]))
        latencies[status := int(headers[9:12])].append(time.perf_counter() - began)
        if b'"error"' in reply or status not in (200, 429):
            raise RuntimeError(reply)
        if status == 429:
            await asyncio.sleep(1)  # As Retry-After asks.
    writer.close()


@contextmanager
def started(*arguments: object) -> Iterator[Server]:
    """Python with these arguments, which has to print its address."""
    command, variables = [sys.executable, *map(str, arguments)], {"LAYERKNN_API_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            assert process.stdout is not None
            port = int(process.stdout.readline().rpartition(b":")[2])
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()


def serving(*arguments: object) -> Any:
    """A context with `layerknn serve`."""
    return started("-c", "from layerknn.cli import main; main()", "serve", *arguments, "--port", 0)
