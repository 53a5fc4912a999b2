import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from distributed import Client, LocalCluster

# What `dask worker` runs, without its HTTP routes. A path under /proc/self/cwd differs by worker.
WORKER = """
import asyncio, sys, distributed
async def main():
    options = dict(nthreads=1, host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    async with distributed.Worker(sys.argv[1], **options) as worker:
        await worker.finished()
asyncio.run(main())
"""


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """A scheduler on loopback. `cluster.staff()` starts processes until it has two workers."""
    home, processes = tmp_path_factory.mktemp("workers"), []
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 0}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as local, Client(local, set_as_default=False) as client:

        def staff():
            for _ in range(2 - sum(process.poll() is None for process in processes)):
                command = [sys.executable, "-c", WORKER, local.scheduler_address]
                environment = {**os.environ, "OMP_NUM_THREADS": "1"}
                processes.append(subprocess.Popen(command, cwd=home, env=environment))
            client.wait_for_workers(2, timeout=300)
            return client

        local.staff = staff
        try:
            yield local
        finally:
            for process in processes:
                process.kill()
                process.wait()


@pytest.fixture
def client(cluster):
    return cluster.staff()


@pytest.fixture
def killing(client):
    """In its block, one worker is killed by the `calls`-th call of the function that is named."""

    def arm(module, owner, name, calls):
        import importlib
        import signal

        kind = getattr(importlib.import_module(module), owner)
        original, left = getattr(kind, name), [calls]

        def fatal(*arguments, **options):
            result = original(*arguments, **options)
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(kind, name, fatal)

    @contextmanager
    def block(*function, calls=1):
        victim = min(client.nthreads())
        client.run(arm, *function, calls, workers=[victim])
        yield
        assert victim not in client.nthreads()

    return block
