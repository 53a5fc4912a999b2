"""The rules of Windows and of network file systems, simulated on Linux."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.core import files
from layerknn.store import derived, mapping


def is_mapped(path):
    return Path(path).exists() and f" {path}\n" in Path("/proc/self/maps").read_text()


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def windows(monkeypatch):
    """A mapped file can be neither renamed, replaced nor deleted, and readers take no locks.

    Files whose names are added to the result count as mapped by another program.
    """
    foreign = set()

    def guarded(function):
        def call(*paths, **options):
            if any(is_mapped(path) or Path(path).name in foreign for path in paths):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return function(*paths, **options)

        return call

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(
        mapping, "fcntl", type("NoLocks", (), {**vars(fcntl), "flock": lambda *_: 0})
    )
    return foreign


@pytest.mark.parametrize("hard_links", [True, False])
def test_windows_saves_the_index(windows, indexing, repo, rows, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    repo.search(rows(1)[0])
    saved = list(repo.path.glob("derived/*"))
    assert len(saved) == 2 and all(map(is_mapped, saved))


@pytest.mark.parametrize("change", ["remove", "merge"])
def test_windows_deletes_what_this_process_had_mapped(
    windows, indexing, repo, rows, leftovers, change
):
    repo.search(rows(1)[0])
    repo.remove([0, 29]) if change == "remove" else repo.add(*rows(40, seed=2))
    assert not leftovers(repo.path)


def test_windows_says_when_removed_rows_stay_on_disk(windows, repo, leftovers):
    windows.update(path.name for path in repo.path.glob("shards/*.layer0.npy"))
    for ids in ([0], []):
        with pytest.raises(lk.Error, match="cannot be deleted"):
            repo.remove(ids)
    repo.relabel([1], [9])
    assert len(repo) == 29
    windows.clear()
    repo.remove([])
    assert not leftovers(repo.path)


def test_windows_replaces_a_file_once_its_reader_has_closed_it(windows, repo, monkeypatch):
    windows.add("manifest.json")
    monkeypatch.setattr(files.time, "sleep", lambda _: windows.clear())
    repo.relabel([0], [9])
    assert lk.Repository.open(repo.path).labels[0] == 9


def test_a_merge_leaves_files_until_their_reader_is_done(indexing, repo, rows, leftovers):
    # On a network file system, a file that another machine deletes is gone for its readers too.
    reader = lk.Repository.open(repo.path)
    reader.search(rows(1)[0])
    in_use = {path.name for path in repo.path.rglob("*.layer*")}
    repo.add(*rows(40, seed=2))
    assert leftovers(repo.path) == in_use and len(in_use) == 6
    del reader
    assert not leftovers(repo.path)


def test_rows_removed_on_another_machine_give_an_error(repo, rows, monkeypatch):
    lk.Repository.open(repo.path).remove([0])
    monkeypatch.setattr(mapping.Mapping, "size", failing(errno.ESTALE))
    with pytest.raises(lk.Error, match="Open the repository again"):
        repo.search(rows(1)[0])


def test_workers_that_derive_at_once_share_the_first_file(tmp_path):
    layout, first = {"a": ("u1", (4,))}, []

    def recipe(racing):
        if racing:
            first.append(derived.load(tmp_path, "a" * 32, "kind", lambda: recipe(False), True))
        return layout, [{"a": np.full(4, racing)}]

    second = derived.load(tmp_path, "a" * 32, "kind", lambda: recipe(True), True)
    assert first[0]["a"].tolist() == second["a"].tolist() == [0] * 4
    assert len(list(tmp_path.glob("derived/*"))) == 1


def test_a_file_system_without_locks_for_readers(repo, rows, leftovers, monkeypatch):
    no_locks = type("NoLocks", (), {**vars(fcntl), "flock": failing(errno.ENOLCK)})
    monkeypatch.setattr(mapping, "fcntl", no_locks)
    lk.Repository.open(repo.path).add(*rows(40))
    assert not leftovers(repo.path)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_folders_that_cannot_be_synced(tmp_path, rows, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(number)()

    monkeypatch.setattr(os, "fsync", fsync)
    if number == errno.EIO:
        with pytest.raises(lk.Error, match="Input/output error"):
            lk.Repository.create(tmp_path)
    else:
        lk.Repository.create(tmp_path).add(*rows(5))
        assert len(lk.Repository.open(tmp_path)) == 5
