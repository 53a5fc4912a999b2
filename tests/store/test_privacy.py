"""Who can read what we write, and what stays of removed rows."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.core import files
from layerknn.journal.journal import Journal
from layerknn.search.kernels import compilation
from layerknn.search.kernels.compilation import kernel
from layerknn.store import folder

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {mode(path) for path in (folder, *folder.rglob("*"))}


def change(repo, rows):
    """Makes every kind of file that a run has."""
    repo.add(*rows(40, seed=2))
    with repo._transaction() as transaction:
        transaction.remove(repo.ids[:1])
        transaction.attach("undo.json", lambda path: path.write_text("{}"))
    repo.search(rows(1)[0])
    Journal.of(repo).identity()
    assert (repo.path / "journal.sqlite").exists()
    with files.replacing(repo.path / "heldout.npz") as temporary:
        temporary.write_bytes(b"vectors")


def test_a_run_and_what_is_written_from_it_are_private(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(2, size=700)
    x = 2 * np.eye(2, 3)[y] + random.normal(size=(700, 3))
    model = LogisticRegression().fit(x[:200], y[:200])
    monitor = lk.Monitor.build(model, (x[:200], y[:200]), tmp_path / "run")
    monitor.fit((x[200:600], y[200:600]))
    monitor.report(x[600:], tmp_path / "report.html")
    monitor.detector.save(tmp_path / "detector.json")
    monitor.repository.condense(tmp_path / "small")
    assert {mode(path) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_folder_that_was_there_gets_private_files(indexing, tmp_path, rows):
    (tmp_path / "run").mkdir()
    change(lk.Repository.create(tmp_path / "run"), rows)
    assert {mode(path) for path in (tmp_path / "run").rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize(("file", "directory"), [(0o660, 0o770), (0o644, 0o755)])
def test_a_run_that_was_opened_up_stays_so(indexing, repo, rows, file, directory):
    for path in (repo.path, *repo.path.rglob("*")):
        path.chmod(directory if path.is_dir() else file)
    os.umask(0o077)
    change(repo, rows)
    assert list(repo.path.glob("derived/*")) and modes(repo.path) == {file, directory}


def test_a_teams_folder_shares_with_its_group_alone(indexing, tmp_path, rows):
    tmp_path.chmod(0o2775)
    os.umask(0o002)
    change(lk.Repository.create(tmp_path / "run"), rows)
    assert modes(tmp_path / "run") == {0o660, 0o2770}


@as_root
def test_root_leaves_a_run_to_its_owner_and_group(indexing, repo, rows):
    for path in repo.path.rglob("*"):
        os.chown(path, 4321, 8765)
    change(repo, rows)
    assert {(x.stat().st_uid, x.stat().st_gid) for x in repo.path.rglob("*")} == {(4321, 8765)}


@as_root
def test_a_group_that_cannot_be_kept_passes_nothing_to_another(tmp_path, monkeypatch):
    (path := tmp_path / "answers.csv").touch(0o640)
    os.chown(path, -1, 8765)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    with files.replacing(path) as temporary:
        temporary.write_text("new")
    assert mode(path) == 0o600


@pytest.mark.parametrize("given", [0o400, 0o640, 0o666])
def test_a_replaced_file_keeps_its_permissions(repo, given):
    (path := repo.path / "detector.json").touch()
    path.chmod(given)
    with files.replacing(path) as temporary:
        assert mode(temporary) == 0o600
        temporary.write_text("first")
    with repo._transaction() as transaction:
        transaction.attach(path.name, lambda path: path.write_text("second"))
    assert (mode(path), path.read_text()) == (given, "second")


def test_compiled_kernels_are_as_readable_as_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "folders", lambda: [tmp_path])
    assert kernel(lambda x: x + 1)(1) == 2
    assert [mode(path) for path in tmp_path.iterdir()] == [mode(Path(compilation.__file__))]


def holding(path, values):
    wanted = np.asarray(values, "<f4").tobytes()
    return [x for x in path.rglob("*") if x.is_file() and wanted in x.read_bytes()]


def test_a_reader_neither_keeps_removed_rows_in_the_folder_nor_puts_them_back(
    indexing, repo, rows, leftovers
):
    secret = rows(24)[0]["conv"][0]
    early, late = lk.Repository.open(repo.path), lk.Repository.open(repo.path)
    expected = early.search(rows(1)[0]).ids
    (repo.path / f".heldout.npz.{'0' * 32}.partial").write_bytes(secret.astype("<f4").tobytes())
    assert len(holding(repo.path, secret)) >= 2
    repo.remove([0])
    assert np.array_equal(late.search(rows(1)[0], evidence=True).ids, expected)
    assert not holding(repo.path, secret) and not leftovers(repo.path)


def test_the_next_writer_finishes_a_removal_that_was_cut_short(repo, rows, leftovers):
    secret, reader = rows(24)[0]["conv"][0], lk.Repository.open(repo.path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(folder, "sweep", lambda *_: None)
        repo.remove([0])
    assert holding(repo.path, secret)
    repo.relabel([1], [9])
    assert len(reader) == 30 and not holding(repo.path, secret) and not leftovers(repo.path)
