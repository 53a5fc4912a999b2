"""Journals of format 1, as release 2 wrote them, in today's code."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import layerknn as lk
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import database, latest, schema
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue

STORED = Path(__file__).parents[1] / "data" / "run-v2" / "run"
LATEST = len(schema.MIGRATIONS)
KILLED = """
import os, pathlib, sys
from layerknn.journal import schema, sqlite
step = schema.MIGRATIONS[1]
def killed(connection):
    connection.execute("PRAGMA cache_size = 1")
    step(connection)
    connection.execute("CREATE TABLE spilt AS SELECT randomblob(1000000)")
    os.kill(os.getpid(), 9)
schema.MIGRATIONS[1] = killed
sqlite.Sqlite(pathlib.Path(sys.argv[1])).scrub()
"""


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED, tmp_path / "old") / "journal.sqlite"


def contents(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0], set(connection.iterdump())


def tables(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {x: list(map(dict, connection.execute(f"SELECT * FROM {x}"))) for (x,) in names}


@contextmanager
def as_nobody():
    """Permissions do not bind root."""
    root = os.getuid() == 0
    if root:
        os.setresuid(65_534, 65_534, 0)
    try:
        yield
    finally:
        if root:
            os.setresuid(0, 0, 0)


def test_a_stored_journal_keeps_all_that_it_had_and_gains_its_guarantees(old):
    version, before = contents(old)[0], tables(old)
    run = lk.Run.open(old.parent)
    asked = run.detector._policy.asked
    known = {"max_risk": asked.max_risk, "confidence_level": asked.confidence_level}
    terms = latest.terms(run._state.journal)
    assert terms[max(terms)] == Guarantees(**known)
    assert (version, contents(old)[0]) == (1, LATEST)
    after = tables(old)
    for table, rows in before.items():
        for row in rows:
            # The verdicts have gained fields, which are 0.
            grown = {"verdict": row["verdict"] + bytes(33)} if "verdict" in row else {}
            assert any((row | grown).items() <= x.items() for x in after[table]), table
    # Its budgets for classes were not kept, which must not pass for a change of terms.
    assert asked.class_risk or asked.class_miss
    assert run.status().inputs == run.journal_info()["records"]


def test_a_migration_that_is_killed_half_way_changes_nothing(old):
    before = contents(old)
    assert subprocess.run([sys.executable, "-c", KILLED, old]).returncode == -signal.SIGKILL
    assert old.with_name("journal.sqlite-wal").stat().st_size > 500_000
    assert contents(old) == before
    assert len(Journal(old).records()) > 0
    assert contents(old)[0] == LATEST


def test_many_connections_at_once_take_each_step_once(old, tmp_path):
    for path in (old, tmp_path / "new.sqlite"):
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(Journal.identity, [Journal(path) for _ in range(8)]))) == 1
        assert contents(path)[0] == LATEST


def test_a_journal_is_not_migrated_under_a_process_of_release_2(old, monkeypatch):
    before = contents(old)
    with closing(sqlite3.connect(old)) as idle, monkeypatch.context() as patch:
        idle.execute("SELECT * FROM settings").fetchall()
        patch.setattr(database, "PATIENCE_SECONDS", 0.05)
        with pytest.raises(lk.Error, match="Stop that program"):
            lk.Run.open(old.parent).queue()
        assert contents(old) == before
    assert len(lk.Run.open(old.parent).queue()) > 0
    assert contents(old)[0] == LATEST


def test_an_open_journal_refuses_what_a_newer_release_has_migrated(old):
    journal = Journal(old)
    journal.records()
    with closing(sqlite3.connect(old)) as connection:
        connection.execute(f"PRAGMA user_version = {LATEST + 1}")
    for action in (journal.records, lambda: journal.set_limit(10**7)):
        with pytest.raises(lk.Error, match="Upgrade layerknn"):
            action()


@pytest.mark.parametrize("migrated", [False, True])
def test_a_read_only_journal_is_read_and_left_alone(old, migrated):
    writable = Journal(old)
    expected = writable.records()["number"].tolist(), writable.detectors(), Queue(writable).counts()
    writable.database.close()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copy(old if migrated else STORED / old.name, folder))
        path.chmod(0o444)
        path.parent.chmod(0o555)
        before, journal = path.read_bytes(), Journal(path)
        with as_nobody(), journal.snapshot():
            numbers = journal.records()["number"].tolist()
            assert (numbers, journal.detectors(), Queue(journal).counts()) == expected
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_read_only_run_is_migrated_once_for_steering_and_refuses_changes(old, monkeypatch):
    # This imports all that is needed, from folders that another user may not be able to read.
    warm = lk.Run.open(shutil.copytree(STORED, old.parent.with_name("warm")))
    assert warm._state.steering.course and warm.add_classes(["another"])
    with closing(sqlite3.connect(old)) as writer, tempfile.TemporaryDirectory() as folder:
        writer.executescript("UPDATE settings SET value = 1000000000 WHERE name = 'limit'")
        # As a killed server leaves it: with its last commit in the log.
        shutil.copytree(old.parent, folder, dirs_exist_ok=True)
        (Path(folder) / "write.lock").touch()
        for path in [Path(folder), *Path(folder).rglob("*")]:
            os.utime(path, (0, 0))
            path.chmod(0o555 if path.is_dir() else 0o444)
        steps, step, run = [], schema.MIGRATIONS[1], lk.Run.open(folder)
        counted = [schema.MIGRATIONS[0], lambda x: steps.append(step(x)), *schema.MIGRATIONS[2:]]
        monkeypatch.setattr(schema, "MIGRATIONS", counted)
        with as_nobody():
            course, count = run._state.steering.course, len(steps)
            assert run._state.steering.course is course
            assert len(steps) == count > 0
            assert run.journal_info()["limit"] == 10**9
            with pytest.raises(lk.Error, match=r"it is read-only.*journal="):
                run.limit_journal(10**8)
            with pytest.raises(lk.Error, match="Cannot write"):
                run.add_classes(["another"])


def test_sketches_of_format_1_are_compared_only_with_each_other(run, day):
    day(run, 400, 0, answer=False)
    with run.journal.database.writing() as connection:
        connection.execute("UPDATE settings SET value = 200 WHERE name = 'last_of_format_1'")
    items = sorted(run.queue().index)
    for number in (items[0], items[-1]):
        alike = {x for x, _ in Queue(run.journal).similar(number, 400)}
        assert alike == {x for x in items if (x <= 200) == (number <= 200)} - {number} != set()
