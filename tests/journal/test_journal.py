import os
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Timer

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs, World
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error
from layerknn.detector import drift_reference
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import database, erasure, latest, links, locks, payloads, segments
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.journal.sqlite import Sqlite
from layerknn.journal.translation import Translation
from layerknn.learning import cursor
from layerknn.status import groups

pytestmark = pytest.mark.both_databases


@given(arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes()))
@pytest.mark.sqlite
def test_packed_arrays_come_back(array):
    texts = np.array([["a\nb", 'é"']])
    found = payloads.unpack(payloads.pack({"t": texts, "x\n": array, "y": array}))
    assert found["t"].tolist() == texts.tolist()
    assert found["y"].dtype == array.dtype
    np.testing.assert_array_equal(found["y"], array)


def test_every_input_is_recorded_and_the_doubtful_are_queued(run, random):
    inputs = Inputs.drawn(random, 300)
    result, numbers = run.record(inputs, 0)
    records = run.journal.records()
    assert records["number"].tolist() == numbers.tolist() == list(range(1, 301))
    for name in ("prediction", "answer", "accepted", "error_probability", "ood_p_value"):
        np.testing.assert_allclose(records[name], getattr(result, name), rtol=1e-6)
    signs, (_, distances, nearby) = (
        drift_reference.DriftSignals.of_result(result),
        run.journal.surroundings(numbers),
    )
    np.testing.assert_array_equal(distances, signs.distances)
    np.testing.assert_array_equal(nearby, signs.nearby)
    doubtful = numbers[~result.accepted]
    assert 0 < len(doubtful) < 150
    assert sorted(run.queue().index) == doubtful.tolist()
    found, vectors = run.journal.vectors(numbers)
    assert found.tolist() == doubtful.tolist()
    np.testing.assert_array_equal(vectors["points"], inputs.points[~result.accepted])
    assert [x.key for x in run.journal.detectors()] == [run.detector._digest]


def test_spot_checks_ignore_the_verdict_and_the_queue_hides_them(run, random):
    inputs = Inputs.drawn(random, 3_000)
    order = np.argsort(run.assess(inputs).error_probability)
    result, numbers = run.record(
        Inputs(inputs.points[order], inputs.labels[order]), 0.2, random=random
    )
    spot = run.journal.records()["spot_check"]
    assert spot[result.accepted].mean() == pytest.approx(0.2, abs=0.03)
    assert spot[~result.accepted].mean() == pytest.approx(0.2, abs=0.06)
    queue = run.queue()
    assert set(queue.index) == set(numbers[spot | ~result.accepted])
    assert list(Queue(run.journal).listing().frame()) == [
        "id",
        "time",
        "text",
        "prediction",
        "second_opinion",
        "alternative",
    ]
    # The inputs came sorted by doubt, and the queue still does not put the accepted ones first.
    accepted = result.accepted[queue.index - 1]
    assert np.flatnonzero(accepted).mean() / len(queue) == pytest.approx(0.5, abs=0.05)


def test_under_a_void_budget_everything_is_queued(run, random):
    lk.Repository.open(run.repository.path).remove([0])
    with pytest.warns(UserWarning, match="void"):
        run.record(Inputs.drawn(random, 30), 0)
    assert len(run.queue()) == 30


def test_reading_makes_no_journal(run):
    assert len(run.journal.records()) == len(run.queue()) == 0
    assert Queue(run.journal).take("tab", "Ada") == []
    assert not run.learn().last_learn.changed
    assert not run.journal.exists()


@pytest.mark.sqlite
def test_a_locked_journal_is_waited_for_and_then_refuses(run, random, monkeypatch):
    inputs = Inputs.drawn(random, 7)
    run.record(inputs, 1)
    other = sqlite3.connect(run.journal.path, isolation_level=None, check_same_thread=False)
    with closing(other):
        other.execute("BEGIN EXCLUSIVE")
        with monkeypatch.context() as patch, pytest.raises(Error, match="is locked"):
            patch.setattr(database, "PATIENCE_SECONDS", 0.05)
            run.record(inputs, 1)
        Timer(0.2, other.rollback).start()
        assert run.record(inputs, 1)[1].tolist() == list(range(8, 15))
    assert len(run.queue()) == 14


@pytest.mark.filterwarnings("ignore:No threshold", "ignore:The guarantee is waiting")
def test_a_full_journal_keeps_open_items_and_has_room_again_after_learning(run, random, day):
    run.limit_journal(10**6)
    truth = day(run, 600, 0.5, answer=False)
    with pytest.raises(Error, match="limit of 1 MB"):
        for _ in range(3):
            before = run.journal_info()
            run.record(Inputs.drawn(random, 600), 0.5)
    assert run.journal_info() == before
    queue = run.queue()
    assert len(truth.keys() & set(queue.index)) > 250
    Queue(run.journal).review({x: truth.get(x, 0) for x in queue.index})
    run.learn()
    # The rows of the two databases differ in size.
    while len(run.journal.observed(queue.index)) > len(queue) - 100:
        run.record(Inputs.drawn(random, 200), 0.5)
    assert len(run.journal.records()) <= 1_000
    assert run.journal_info()["bytes"] <= 10**6
    # Vectors have made room, but the answers still say what they are about.
    assert run.reviews()["text"].to_dict() == queue["text"].to_dict()
    dropped = set(queue.index) - set(run.journal.observed(queue.index))
    assert dropped and not cursor.unseen(run.repository, run.journal)
    run.undo_learn()
    assert {x.number for x in cursor.unseen(run.repository, run.journal)} == dropped


@pytest.mark.sqlite
def test_only_the_owner_can_read_a_new_journal(run, day):
    mask = os.umask(0o022)
    try:
        day(run, 5, 1)
    finally:
        os.umask(mask)
    files = list(run.repository.path.glob("journal.sqlite*"))
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3


@pytest.mark.sqlite
def test_a_deleted_journal_is_begun_again(run, random):
    run.record(Inputs.drawn(random, 5), 0)
    for file in run.repository.path.glob("journal.sqlite*"):
        file.unlink()
    run.record(Inputs.drawn(random, 3), 0)
    assert len(run.journal.records()) == 3


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "journal format 99.*Upgrade"),
        ("PRAGMA application_id = 5", "not a layerknn journal"),
        (None, "damaged or is not a journal"),
    ],
)
@pytest.mark.sqlite
def test_a_foreign_file_is_refused_and_left_alone(run, random, statement, message):
    inputs, path = Inputs.drawn(random, 3), run.journal.path
    run.record(inputs, 0.5)
    run.journal.database.close()
    if statement:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    else:
        path.write_text("id,label\n" * 100)
    before = path.read_bytes()
    with pytest.raises(Error, match=message):
        run.journal.records()
    with pytest.raises(Error, match=message):
        run.record(inputs, 0.5)
    assert path.read_bytes() == before


def test_ids_of_any_kind_are_kept(run, random):
    for ids in (np.array(["007", "a\ud800"]), np.array([2**64 - 1, 7], np.uint64)):
        run.record(Inputs.drawn(random, 2), 1, ids)
    assert list(run.journal.ids(range(1, 5)).values()) == ["007", "a?", str(2**64 - 1), 7]


def test_another_model_reads_classes_by_name(run, day):
    day(run, 50, 1)
    mine = run.journal.records()
    names = ("eel", "dog", "cat", "bee")
    other = Journal(run.journal.path, names, "another model")
    expected = np.array([UNKNOWN, 3, 2, 1])
    assert other.records().labels.tolist() == expected[mine.labels].tolist()
    assert other.records()["prediction"].tolist() == expected[mine["prediction"]].tolist()
    assert Queue(other).items([1])[0].table is None
    Queue(other).review({1: names.index("eel"), 2: names.index("bee")})
    assert other.records().labels[:2].tolist() == [0, 3]
    assert run.journal.records().labels[:2].tolist() == [lk.UNKNOWN, NAMES.index("bee")]


def test_a_failed_write_leaves_nothing(run, day):
    day(run, 20, 1, answer=False)
    with pytest.raises(ZeroDivisionError), run.journal.database.writing() as connection:
        database.put(connection, "last_record", 99)
        1 / 0  # noqa: B018
    assert list(day(run, 1, 0, answer=False)) == [21]


@pytest.mark.sqlite
def test_erased_inputs_leave_no_copy_in_pages_that_were_split(run, random):
    inputs, names = Inputs.drawn(random, 600), [f"person{x}." for x in range(600)]
    run.record(inputs, 1, np.array(names))
    for part in np.array_split(random.permutation(600) + 1, 5):
        Queue(run.journal).review(dict.fromkeys(part.tolist(), UNKNOWN))
    run.erase(names[::2])
    content = b"".join(file.read_bytes() for file in run.repository.path.glob("journal*"))
    assert [name for name in names if name.encode() in content] == names[1::2]


@pytest.mark.sqlite
def test_the_log_does_not_keep_growing(run, day, random):
    day(run, 1, 0)
    for _ in range(40):
        with run.journal.database.writing(durable=False) as connection:
            database.put(connection, "dropped", random.bytes(10**6))
    assert run.journal.path.with_name("journal.sqlite-wal").stat().st_size < 10**7


@pytest.mark.sqlite
def test_a_durable_commit_flushes_the_drive_on_any_system(tmp_path):
    with Sqlite(tmp_path / "journal.sqlite").writing() as connection:
        assert connection.execute("PRAGMA synchronous").fetchone() == (2,)
        assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.sqlite
def test_only_the_journal_speaks_sql():
    package = Path(lk.__file__).parent
    # The tables of users' files are read and written with DuckDB, which has SQL of its own.
    others = {*package.rglob("*.py")} - {*package.glob("journal/*"), *package.glob("data/tables/*")}
    sql = re.compile(r"sqlite3|\.database\b|\b(SELECT|INSERT|UPDATE|DELETE FROM|PRAGMA) ")
    assert len(others) > 50
    assert not [file for file in others if sql.search(file.read_text("utf-8"))]
    unnamed = re.compile(r"SELECT \*|INTO \w+ VALUES")
    assert not [x for x in package.glob("journal/*.py") if unnamed.search(x.read_text("utf-8"))]


def test_a_snapshot_does_not_see_later_writes(run, day):
    day(run, 10, 1, answer=False)
    with run.journal.snapshot():
        day(World(run.repository.path), 5, 1)
        assert (len(run.journal.records()), len(run.queue()), len(run.reviews())) == (10, 10, 0)
    assert (len(run.journal.records()), len(run.reviews())) == (15, 5)


def test_guarantees_are_kept_whole_and_follow_their_classes(run, random):
    inputs = Inputs.drawn(random, 600)
    budgets = {"class_risk": {("ant", "bee"): 0.2}, "class_miss": {"dog": 0.3}, "coverage": 0.9}
    asked = Guarantees(0.1).amended(run.repository._classes, **budgets)
    detector = run.detector._calibrated(replace(run.observed(inputs), labels=inputs.labels), asked)
    detector.save(run.repository.path / "detector.json")
    run.record(Inputs.drawn(random, 3), 0)
    assert [*latest.terms(run.journal).values()] == [asked]
    (other,) = latest.terms(Journal(run.journal.path, ("dog", "bee"), "another model")).values()
    assert (other.class_risk, other.class_miss) == ((), (((0,), 0.3),))


@pytest.mark.parametrize(("encoded", "telling"), [([], "neck"), (["encoder"], "encoder")])
@pytest.mark.sqlite
def test_a_models_own_layer_called_encoder_is_not_the_second_model(
    run, random, monkeypatch, encoded, telling
):
    vectors = {layer: random.normal(size=(1, 8)) for layer in ("encoder", "neck", "head")}
    seen = replace(run.observed(Inputs.drawn(random, 1)), vectors=vectors)
    sketch = np.frombuffer(payloads.observed(seen, [0], encoded, Translation())[0][0], "<f2")
    unit = vectors[telling][0] / np.linalg.norm(vectors[telling])
    np.testing.assert_allclose(abs(sketch), abs(unit), atol=1e-3)
    widths = dict.fromkeys(vectors, 8) | {"head": 4}
    repository = run.repository
    monkeypatch.setattr(type(repository), "_widths", widths)
    monkeypatch.setattr(type(repository), "_encoded", encoded)
    assert groups.layers_of(repository) == (encoded or ["encoder", "neck"])
    grown = replace(repository._classes, count=5, names=None, columns=(0, 1, 2, 3))
    monkeypatch.setattr(type(repository), "_classes", grown)
    assert groups.layers_of(repository) == (encoded or ["encoder", "neck"])


def test_any_text_is_kept_and_found_as_it_is(run, random):
    long = random.bytes(5_000).hex()
    ids = ["a", "a\0b", "a\1\1b", "7", "NULL", "\\'\"{,}? $1 :x", "😀", long]
    inputs = Inputs.drawn(random, len(ids))
    numbers = run.record(inputs, 1, np.array(ids))[1].tolist()
    assert run.record(inputs, 1, np.array(ids))[1].tolist() == numbers
    items = Queue(run.journal).items([*numbers, 2**70])
    assert [(x.id, x.source) for x in items] == [(x, f"text of {x}") for x in ids]
    assert [erasure.numbers_of(run.journal, [x]) for x in ids] == [[x] for x in numbers]


def test_a_named_lock_has_one_holder_until_it_runs_out(run):
    def taken(holder, seconds=60):
        return locks.take(run.journal, "learn", holder, seconds)

    assert [taken("a"), taken("b"), taken("a", -1), taken("b")] == [True, False, True, True]
    locks.release(run.journal, "learn", "a")
    assert not taken("a") and locks.take(run.journal, "other", "a", 60)
    locks.release(run.journal, "learn", "b")
    assert taken("a")


def test_a_link_is_found_by_its_hashes_even_when_revoked(run):
    links.add(run.journal, "Ada", links.LEAD, "cookie", "key")
    assert links.find(run.journal, "cookie", "wrong") is None
    links.revoke(run.journal, "Ada")
    (link,) = links.every(run.journal)
    assert links.find(run.journal, "cookie", None) == link and link.revoked >= link.made


def test_an_erasure_takes_names_of_neighbours_and_unused_segments_along(run, day):
    day(run, 2, 1)
    with run.journal.database.writing() as connection:
        segments.enrolled(connection, ["Ada's firm"])
        evidence = payloads.pack({"ids": np.array(["gone", "kept"])})
        connection.execute("UPDATE observations SET evidence = ?", [evidence])
    erasure.delete(run.journal, [1], ["gone"])
    with run.journal.database.reading() as connection:
        ((evidence,),) = connection.execute("SELECT evidence FROM observations")
    assert payloads.unpack(evidence)["ids"].tolist() == ["", "kept"]
    assert latest.segment_names(run.journal) == {segments.NONE: ""}
    with pytest.raises(Error, match="This run has no class"):
        Journal(run.journal.path, ("eel", "fox"), "another model").check_answers()
