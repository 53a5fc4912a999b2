"""How the search behaves in a process: odd arrays, threads, forks, signals and other CPUs."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import layerknn as lk
from layerknn.core import process
from layerknn.search.kernels import cpu
from layerknn.search.kernels.workers import Workers

ROWS = np.random.default_rng(0).integers(0, 50, (300, 6)).astype(np.float32)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "read-only": read_only,
    "transposed": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": lambda a: np.frombuffer(b" " + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "float64": np.float64,
    "big-endian": lambda a: a.astype(">f4"),
    "integers": np.uint8,
    "feature maps": lambda a: a.reshape(-1, 2, 3),
    "lists": np.ndarray.tolist,
    "tensor": lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_array_gives_the_result_of_a_clean_one(stored, kernels, metric, form):
    expected = stored(ROWS, metric=metric).search({"x": ROWS[:9]}, 5)
    repo = stored(FORMS[form](ROWS), metric=metric)
    for wanted in (True, False):
        kernels(wanted)
        table = repo.search({"x": FORMS[form](ROWS[:9])}, 5)
        assert np.array_equal(table.ids, expected.ids)
        assert np.array_equal(table.distances, expected.distances)


@pytest.mark.parametrize("wanted", [True, False])
def test_no_queries_give_an_empty_table(stored, kernels, metric, wanted):
    kernels(wanted)
    table = stored(ROWS, metric=metric).search({"x": ROWS[:0]}, 5)
    assert table.ids.shape == table.labels.shape == table.distances.shape == (0, 1, 5)


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        ({"x": ROWS}, {"k": 301}, "k is 301, but the repository has 300 rows"),
        ({"x": ROWS}, {"k": 0}, "k must be a whole number"),
        ({"x": ROWS}, {"k": 2.5}, "k must be a whole number"),
        ({"x": ROWS}, {"k": 10**9}, "from 1 to 10,000"),
        ({"x": ROWS}, {"threads": 0}, "threads must be"),
        (
            {"x": ROWS[:, :4]},
            {},
            '"x" has 6 values per sample in the repository and 4 in the query',
        ),
        ({"y": ROWS}, {}, 'has the layers "x", and the query "y"'),
        ({"x": ROWS[0]}, {}, "For a single sample"),
        (ROWS, {}, "must map layer names to arrays"),
        ({"x": np.vstack([ROWS, [np.nan] * 6])}, {}, 'Sample 300 has the value nan in layer "x"'),
        ({"x": np.full((1, 6), 1e200)}, {}, r"Sample 0 has the value 1e\+200"),
    ],
)
def test_bad_queries_are_refused(stored, queries, options, message):
    with pytest.raises(lk.Error, match=message) as caught:
        stored(ROWS).search(queries, **options)
    assert isinstance(caught.value, ValueError)


def test_threads_share_a_repository_and_leave_other_pools_alone(stored, metric):
    repo = stored(ROWS, metric=metric)
    before = torch.get_num_threads(), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda row: repo.search({"x": ROWS[[row]]}, 3), range(40)))
    assert np.array_equal([t.ids[0] for t in tables], repo.search({"x": ROWS[:40]}, 3).ids)
    assert (torch.get_num_threads(), threadpool_info()) == before


def test_a_forked_worker_searches_after_its_parent(stored, metric):
    repo = stored(ROWS, metric=metric)
    expected = repo.search({"x": ROWS}, 3).ids
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((repo.search({"x": ROWS}, 3).ids != expected).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_threads_never_exceed_the_cpus_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert Workers(None).threads == Workers(64).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("wanted", [True, False])
def test_flushed_denormals_do_not_reach_the_search(stored, kernels, wanted):
    kernels(wanted)
    rows = np.float32(1e-42) * ROWS
    repo = stored(rows, metric="manhattan")
    expected = repo.search({"x": rows[:5]}, 4)
    torch.set_flush_denormal(True)
    try:
        table = repo.search({"x": rows[:5]}, 4)
    finally:
        torch.set_flush_denormal(False)
    assert expected.distances[:, :, 1:].all()
    assert np.array_equal(table.distances, expected.distances)


def test_bounds_are_held_for_a_block_of_queries_only(stored, monkeypatch):
    rows = np.random.default_rng(0).random((4000, 8), np.float32)
    repo = stored(rows)
    repo.search({"x": rows[:1]}, 1)
    sizes = []
    scratch = Workers.scratch
    monkeypatch.setattr(cpu, "WORKING_BYTES", 400_000)
    monkeypatch.setattr(Workers, "scratch", lambda w, s: sizes.append(np.prod(s)) or scratch(w, s))
    assert repo.search({"x": rows}, 1, threads=1).ids.ravel().tolist() == list(range(4000))
    assert 4 * max(sizes) <= 400_000


def test_ctrl_c_stops_the_kernels(stored, request):
    # A shell's background jobs start with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    # Every row ties with every other, so nothing is pruned and the search would take minutes.
    repo = stored(np.random.default_rng(0).random((20_000, 512), np.float32))
    queries = {"x": np.broadcast_to(np.float32(0), (50_000, 512))}
    repo.search({"x": queries["x"][:1]}, 1)
    main = threading.main_thread().ident

    def working():
        return [t for t in threading.enumerate() if t.name.startswith("layerknn")]

    def interrupt():
        while not working():
            time.sleep(0.01)
        time.sleep(0.2)
        signal.pthread_kill(main, signal.SIGINT)

    for thread in working():
        thread.join()
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        repo.search(queries, 1)
    for thread in working():
        thread.join(30)
    assert not working()
    assert repo.search({"x": queries["x"][:1]}, 1).ids.item() == 0


def test_the_blas_gets_its_threads_back_also_after_an_error():
    def threads():
        return {library.num_threads for library in process.blas_libraries()}

    with threadpool_limits(2, "blas"):
        with pytest.raises(KeyError) as error, process.one_blas_thread():
            raise KeyError(threads())
        assert (error.value.args[0], threads()) == ({1}, {2})


def test_the_evidence_of_a_small_batch_wakes_no_thread_of_the_blas(tmp_path, monkeypatch):
    from layerknn.search.ridge import KernelRidge

    vectors, threads, scores = np.random.default_rng(0).random((60, 4)), [], KernelRidge.scores
    repository = lk.Repository.create(tmp_path / "run")
    repository.add({"x": vectors}, np.arange(60) % 2)

    def watched(*arguments):
        threads.extend(library.num_threads for library in process.blas_libraries())
        return scores(*arguments)

    monkeypatch.setattr(KernelRidge, "scores", watched)
    with threadpool_limits(2, "blas"):
        repository.search({"x": vectors[:16]}, evidence=True)
    assert set(threads) == {1}
