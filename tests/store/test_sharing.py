"""Several writers and readers of one folder."""

import errno
import multiprocessing
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.store import folder, transaction

FORK = multiprocessing.get_context("fork")


def test_writers_take_turns_and_readers_see_whole_commits(tmp_path):
    repo = lk.Repository.create(tmp_path)

    def write(label):
        for _ in range(15):
            repo.add({"x": np.full((3, 2), label)}, [label] * 3)

    writers = [FORK.Process(target=write, args=[label]) for label in (1, 2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        reader = lk.Repository.open(tmp_path)
        reader.verify()
        assert len(reader) % 3 == 0
        if len(reader):
            assert np.array_equal(reader._vectors("x", reader.ids)[:, 0], reader.labels)
    final = lk.Repository.open(tmp_path)
    assert final.ids.tolist() == list(range(90))
    assert np.bincount(final.labels).tolist() == [0, 45, 45]


def test_a_writer_that_waits_too_long_is_refused(repo, rows, monkeypatch):
    monkeypatch.setattr(folder, "PATIENCE_SECONDS", 0.05)
    with repo._transaction(), pytest.raises(lk.Error, match="Another writer"):
        lk.Repository.open(repo.path).add(*rows(1))


def test_a_reader_keeps_its_view_when_its_files_are_deleted(repo, rows):
    queries, reader = rows(4, seed=9)[0], lk.Repository.open(repo.path)
    expected, old_files = repo.search(queries, 5), set(repo.path.glob("shards/*"))
    repo.add(*rows(40, seed=2))
    repo.remove(range(20))
    assert not old_files & set(repo.path.glob("shards/*"))
    assert np.array_equal(reader.search(queries, 5).ids, expected.ids)


def test_a_read_only_folder_can_be_searched(repo, rows, monkeypatch, request):
    queries = rows(4, seed=9)[0]
    expected, before = repo.search(queries, 5), set(repo.path.rglob("*"))
    request.getfixturevalue("indexing")

    def refuse(*arguments, **options):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert np.array_equal(lk.Repository.open(repo.path).search(queries, 5).ids, expected.ids)
    assert set(repo.path.rglob("*")) == before


def test_more_shards_than_the_usual_limit_of_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(transaction, "SHARD_ROWS", 1)
    lk.Repository.create(tmp_path).add({"x": np.ones((150, 2))}, [0] * 150)

    def read():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
        assert len(lk.Repository.open(tmp_path)._snapshot.shards) == 150

    reader = FORK.Process(target=read)
    reader.start()
    reader.join()
    assert reader.exitcode == 0


def test_threads_search_whole_states_while_another_changes_the_same_object(repo, rows):
    queries = rows(3, seed=9)[0]
    repo.relabel(repo.ids, np.zeros(30, int))

    def change():
        for label in range(1, 20):
            repo.relabel(repo.ids, np.full(30, label))

    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        while not changing.done():
            table = repo.search(queries, 30, evidence=True)
            assert (table.labels == table._counts.argmax()).all()
        changing.result()
    assert (repo.search(queries, 30).labels == 19).all()


def test_what_follows_from_the_rows_is_worked_out_once_for_each_state(repo, rows):
    first, second = (repo.search(rows(1)[0], 3) for _ in range(2))
    assert first._counts is second._counts and first._classes is second._classes
    repo.add(*rows(1))
    assert repo.search(rows(1)[0], 3)._counts.sum() == 31
