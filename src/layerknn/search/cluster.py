"""Search on a Dask cluster, and what building there shares with it.

Workers map the shards themselves; only queries and neighbours travel.
"""

import hashlib
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core import process
from layerknn.core.errors import ArgumentError, Error, require
from layerknn.core.progress import progress
from layerknn.search.engine import Engine
from layerknn.search.kernels.metrics import EMPTY
from layerknn.search.kernels.slabs import TILE
from layerknn.search.options import EXACT, Scope
from layerknn.store import manifest as manifests
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import Snapshot

PATIENCE_SECONDS = 30
BLOCK_BYTES = 2**27
"""The most queries, or neighbours, that travel at once."""
_WARM_REPOSITORIES = 4
_warm: dict[Path, tuple[str, Engine]] = {}
_opening = threading.Lock()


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


@dataclass(frozen=True)
class _Request:
    """One block of queries. `files` is a digest of the names of the caller's files."""

    folder: Path
    manifest: Manifest
    files: str
    k: int
    threads: int
    memory: int | None
    queries: Sequence[np.ndarray] = ()


def search(
    client: Any,
    state: Snapshot,
    queries: Sequence[np.ndarray],
    k: int,
    shares: Sequence[float],
    threads: int | None,
    memory: int | None,
) -> np.ndarray:
    """What `Indexed.search` gives for the whole of `state`."""
    slots, count = worker_threads(client), len(queries[0])
    import distributed

    files = hashlib.sha256("".join(file.name for file in state.manifest.files).encode()).hexdigest()
    request = _Request(state.folder, state.manifest, files, k, threads or 1, memory)
    keys = np.full((count, len(queries), k), EMPTY)
    row_bytes = max(4 * sum(state.manifest.layers.values()), 8 * len(queries) * k)
    step = max(1, BLOCK_BYTES // row_bytes)
    with submitting(client) as submit, progress("Searching", count, "inputs") as bar:
        for start in range(0, count, step):
            block = [np.ascontiguousarray(x[start : start + step], np.float32) for x in queries]
            shared = submit(same, replace(request, queries=block))
            # The same rows go to the same worker every time, which has them in memory.
            pending = distributed.as_completed(
                [
                    submit(
                        _search_part, shared, scope, part, workers=[slot], allow_other_workers=True
                    )
                    for slot, scope, part in _plan(state, shares, len(block[0]), slots)
                ],
                loop=client.loop,
            )
            total, best = pending.count(), keys[start : start + step]
            for done, future in enumerate(pending, 1):
                part, found = future.result()
                best[part] = np.sort(np.concatenate([best[part], found], axis=2))[:, :, :k]
                bar.update(start + len(best) * done // total - bar.n)
    return keys


def _plan(
    state: Snapshot, shares: Sequence[float], count: int, slots: list[str]
) -> Iterator[tuple[str, Scope, slice]]:
    """Gives each of `slots` an equal span of rows, as a task for each slab that the span meets.

    Cells cannot be cut by rows, so slots that share a slab then share out the queries.
    """
    probed = any(0 < share < EXACT for share in shares)
    cuts = np.arange(len(slots) + 1) * len(state) // len(slots)
    for number, slab in enumerate(state.spans):
        first, stop = state.starts[[slab.shards.start, slab.shards.stop]].tolist()
        ends = np.clip(cuts - first, 0, stop - first)
        if probed:
            ends = ends * count // (stop - first)
        else:
            ends = np.minimum(-(-ends // TILE) * TILE, stop - first)
        for slot, start, end in zip(slots, ends.tolist(), ends[1:].tolist(), strict=False):
            if start < end and probed:
                yield slot, Scope([number], shares), slice(start, end)
            elif start < end:
                yield slot, Scope([number], shares, slice(start, end)), slice(None)


def _search_part(request: _Request, scope: Scope, part: slice) -> tuple[slice, np.ndarray]:
    import distributed

    # Dask counts mapped pages as a worker's own, and stops one that has too many.
    worker = distributed.get_worker()
    memory = request.memory or (worker.memory_manager.memory_limit or process.memory()) // 2
    queries = [layer[part] for layer in request.queries]
    engine = _engine(request)
    return part, engine.indexed.search(
        queries, request.k, scope, request.threads, memory, worker.state.nthreads
    )


def _engine(request: _Request) -> Engine:
    """This worker's engine of the caller's state."""
    folder = request.folder
    with _opening:
        files, engine = _warm.pop(folder, ("", None))
        if engine is None or files != request.files:
            try:
                state = Snapshot(folder, request.manifest, engine.state if engine else None)
            except Error as error:
                if visible_manifest(folder) == request.manifest:
                    raise
                raise Error(
                    f"The repository in {folder} has changed since it was opened, or a worker sees "
                    "another one at that path. Open it again."
                ) from error
            engine = Engine(state, engine)
        _warm[folder] = request.files, engine
        if len(_warm) > _WARM_REPOSITORIES:
            del _warm[next(iter(_warm))]
    return engine
