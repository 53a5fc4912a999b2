"""What searching and building on a cluster share."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerknn.core.errors import ArgumentError, Error, require
from layerknn.store import manifest as manifests

PATIENCE_SECONDS = 30


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """A client of the scheduler at `address`."""
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(
            f"Cannot reach a Dask scheduler at {address}: {error}. Give the address that "
            "`dask scheduler` prints, like tcp://HOST:8786."
        ) from error
    with client:
        yield client


def worker_threads(client: Any) -> list[str]:
    """The address of the worker of each thread in the cluster, sorted."""
    if not isinstance(client, require("distributed", "dask").Client):
        raise ArgumentError(
            f"client must be a dask.distributed.Client, not {client!r:.60}. For an address, pass "
            "Client(address)."
        )
    if client.status != "running":
        raise ArgumentError(f"The Dask client is {client.status}. Pass one that is connected.")
    if not client.nthreads():
        try:
            client.wait_for_workers(1, PATIENCE_SECONDS)
        except TimeoutError:
            raise Error("The cluster has no workers. Start some with `dask worker`.") from None
    return sorted(address for address, count in client.nthreads().items() for _ in range(count))


@contextmanager
def submitting(client: Any) -> Iterator[Callable[..., Any]]:
    """Yields `client.submit` for tasks that carry data, and explains the cluster's failures.

    Unlike scattered data, a task's arguments stay with the scheduler, so it can run the task again
    when a worker dies.
    """
    import dask
    import distributed

    def submit(*arguments: Any, **options: Any) -> Any:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return client.submit(*arguments, pure=False, **options)

    try:
        yield submit
    except distributed.KilledWorker as error:
        raise Error(
            "Workers kept dying on the same task, perhaps for lack of memory. See their logs."
        ) from error
    except distributed.client.FutureCancelledError as error:
        raise Error(f"The cluster dropped the work: {error} Check the scheduler.") from error


def same(value: Any) -> Any:
    """A task that puts `value` on the cluster once, for other tasks to share."""
    return value


def visible_manifest(folder: Path) -> manifests.Manifest:
    """What this worker finds in `folder`."""
    import distributed

    try:
        return manifests.read(folder)
    except Error as error:
        raise Error(
            f"The worker {distributed.get_worker().address} on {socket.gethostname()} cannot see "
            f"the folder {folder}. Put it on storage that every machine has at that path."
        ) from error
