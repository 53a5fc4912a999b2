"""A journal's move to another file or database."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import layerknn as lk
from benchmarks.loop.world import Inputs, World
from layerknn.cli import main
from layerknn.journal import database, sqlite
from layerknn.journal.journal import copy_whole
from layerknn.journal.queue import Queue


def contents(journal):
    with journal.database.reading() as connection:
        return {
            table: set(connection.execute(f"SELECT {', '.join(columns)} FROM {table}"))
            for table, columns in sqlite.tables().items()
        }


def test_a_run_goes_on_learning_from_its_copy_there_and_back(run, day, random, postgres):
    day(run, 300, 0.3)
    for ids in (np.array(["007", "7", "a\0b"]), np.array([7, -1, 2**62])):
        run.record(Inputs.drawn(random, 3), 1, ids)
    Queue(run.learn().journal).take("tab", "Ada")
    for target in (postgres.journal(), run.journal.path):
        old, before, rows = run.journal, contents(run.journal), len(run.repository)
        assert contents(run.copy_journal(target).journal) == before
        assert run.journal is not old and not run.learn().last_learn.changed
        answered = len(run.reviews())
        day(run, 20, 1)
        assert len(run.learn().repository) - rows == len(run.reviews()) - answered == 20
        with pytest.raises(lk.Error, match="has been copied to") as caught:
            Queue(old).review({301: 0})
        assert postgres.password not in str(caught.value)
    stored = b"".join(x.read_bytes() for x in run.repository.path.glob("journal*"))
    assert postgres.password.encode() not in stored


def test_a_released_journal_is_copied_whole(postgres, tmp_path):
    stored = Path(__file__).parents[1] / "data" / "run-v2" / "run"
    run = lk.Run.open(shutil.copytree(stored, tmp_path / "old"))
    reviews, queue, inputs = run.reviews(), run.queue(), run.status().inputs
    run.copy_journal(postgres.journal())
    assert run.reviews().equals(reviews) and run.queue().equals(queue)
    assert run.status().inputs == inputs


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_copy_that_fails_changes_nothing(run, day, tmp_path, monkeypatch, request, kind):
    target = request.getfixturevalue(kind).journal() if kind == "postgres" else tmp_path / "new"
    day(run, 30, 1)
    before, stream = contents(run.journal), sqlite._SqliteConnection.stream

    def failing(self, query):
        return stream(self, "SELECT nothing FROM" if query.endswith("replies") else query)

    with monkeypatch.context() as patch, pytest.raises(lk.Error):
        patch.setattr(sqlite._SqliteConnection, "stream", failing)
        run.copy_journal(target)
    assert contents(run.journal) == before
    assert World(run.repository.path, target).journal_info()["records"] == 0
    day(run.copy_journal(target, backup=True), 1, 1)
    with pytest.raises(lk.Error, match="is not empty"):
        run.copy_journal(target)
    assert World(run.repository.path, target).journal_info()["records"] == 30


def test_a_journal_is_not_copied_onto_itself_or_from_nowhere(run, tmp_path):
    with pytest.raises(lk.Error, match="nothing to copy"):
        run.copy_journal(tmp_path / "new")
    with pytest.raises(lk.Error, match="is this journal"):
        copy_whole(run.limit_journal(10**7).journal, run.journal, retire=True)


def test_a_retired_journal_never_takes_the_place_of_its_copy(run, day, tmp_path):
    day(run, 5, 1)
    old, new = run.journal, run.copy_journal(tmp_path / "new").journal
    day(run, 5, 1)
    forgetful = World(run.repository.path)
    with pytest.raises(lk.Error, match="has been copied to"):
        forgetful.copy_journal(tmp_path / "third")
    with pytest.warns(UserWarning, match="has been copied to"):
        forgetful.copy_journal(tmp_path / "third", backup=True)
    with pytest.raises(lk.Error, match="is not empty"):
        run.copy_journal(old.path, backup=True)
    with new.database.writing() as connection:  # As a crash in a copy back leaves it.
        database.put(connection, database.MOVED, str(old.path))
    with pytest.raises(lk.Error, match="is not empty"):
        forgetful.copy_journal(new.path)
    assert run.copy_journal(old.path).journal_info()["records"] == 10


def test_the_old_journal_points_to_the_new_and_is_erased_with_it(run, random, tmp_path):
    run.record(Inputs.drawn(random, 3), 1, np.array(["first", "second", "third"]))
    folder, new = run.review([1, 2, 3], [0, 0, 0]).learn().repository.path, tmp_path / "new.sqlite"
    result = CliRunner().invoke(main, ["journal", str(folder), "--copy-to", str(new)])
    assert f"--journal {new}" in result.output
    with pytest.warns(UserWarning, match="has been copied to"):
        run.status()
    with pytest.raises(lk.Error, match="has been copied to"):
        run.erase(["first"])
    moved = World(folder, new).erase(["first"]).erase(records=[3])
    assert moved.last_removal.rows == moved.last_removal.records == 1
    stored = b"".join(x.read_bytes() for x in [*folder.glob("journal*"), *tmp_path.glob("new*")])
    assert [x for x in ("first", "second", "third") if f"text of {x}".encode() in stored] == [
        "second"
    ]


@pytest.mark.parametrize(
    "words",
    [
        "postgresql://ada:hunter2@db/x",
        "RUN postgresql://ada:hunter2@db/x",
        "RUN postgresql://db/x?password=hunter2",
        "RUN --limit postgresql://ada:hunter2@db/x",
        "RUN --journal ada:hunter2@db:5432/x",
    ],
)
def test_a_url_in_the_wrong_place_is_not_quoted_with_its_password(run, words):
    arguments = [str(run.repository.path) if x == "RUN" else x for x in words.split()]
    result = CliRunner().invoke(main, ["journal", *arguments])
    assert result.exit_code and "Error" in result.output and "hunter2" not in result.output
