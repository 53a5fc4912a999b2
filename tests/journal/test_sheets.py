import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from benchmarks.loop.world import NAMES, Inputs
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import Error
from layerknn.data.tables import writers
from layerknn.journal import sheets
from layerknn.journal.queue import Applied

pytestmark = [
    pytest.mark.both_databases,
    pytest.mark.filterwarnings("ignore:.*(is the header|left out the empty)"),
]


@pytest.fixture
def sheet(run, day):
    day(run, 6, 1, answer=False)
    return run.sheet()


def apply(run, path):
    return run.review_file(path, reviewer="Ada")


def saved(frame, path):
    writers.write([frame], path, choices={"label": NAMES})
    return path


def answers(run):
    return run.reviews()["label"].to_dict()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_sheet_comes_back_and_blank_rows_stay_open(run, sheet, tmp_path, suffix):
    assert set(sheet["prediction"]) <= set(NAMES)
    assert (sheet["alternative"] != sheet["prediction"]).all()
    sheet["label"] = ["bee", " CAT ", "", "Unknown", NAMES[3], " "]
    path = saved(sheet, tmp_path / f"queue{suffix}")
    assert apply(run, path) == Applied(new=4, unanswered=2)
    assert answers(run) == dict(zip(sheet["record"][[0, 1, 3, 4]], [1, 2, UNKNOWN, 3], strict=True))
    assert apply(run, path) == Applied(repeated=4, unanswered=2)
    assert len(run.queue()) == 2


def test_a_sheet_may_be_saved_as_spreadsheets_do(run, sheet, tmp_path):
    path = tmp_path / "queue.csv"
    with path.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [
                ["Tuesday's queue", "", ""],
                ["Label ", "CHECK", "Record"],
                *(["dog", x.check.upper(), f"{x.record},0"] for x in sheet[::-1].itertuples()),
                ["", "", ""],
            ]
        )
    apply(run, path)
    assert answers(run) == dict.fromkeys(range(1, 7), 3)


@pytest.mark.parametrize("cell", ["1234", "1,234", "1.234", "1 234", "1234.0", "1.234,00"])
@pytest.mark.sqlite
def test_record_numbers_survive_number_formats(tmp_path, cell):
    (path := tmp_path / "queue.csv").write_text(f'record,label\n"{cell}",ant\n')
    assert sheets.read(path, Classes(4, NAMES))[0][0].record == 1234


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("label", "cats", 'row 5: the label "cats" is not one of.*"cat".*write "unknown"'),
        ("label", "-1", 'row 5: the label "-1" is not one of'),
        ("record", "", 'row 5: "" is not a record number'),
        ("record", "99", "row 5: this is not the queue's record 99"),
        ("check", "bcdfgh", "row 5: .*from another journal"),
    ],
)
@pytest.mark.sqlite
def test_one_bad_row_is_named_and_nothing_is_stored(run, sheet, tmp_path, column, cell, message):
    sheet = sheet.assign(label="ant").astype(str)
    sheet.loc[3, column] = cell
    with pytest.raises(Error, match=message):
        apply(run, saved(sheet, tmp_path / "queue.csv"))
    assert answers(run) == {}


def test_rows_that_disagree_are_refused(run, sheet, tmp_path):
    twice = sheet.iloc[[0, 1, 0]].assign(label=["ant", "ant", "bee"])
    with pytest.raises(Error, match="row 4: row 2 gives the same input another label"):
        apply(run, saved(twice, tmp_path / "queue.csv"))


def test_without_its_check_column_a_sheet_is_checked_by_id(run, sheet, tmp_path):
    sheet = sheet.drop(columns="check").assign(label="ant")
    with pytest.raises(Error, match="row 2: this is not the queue's record"):
        apply(run, saved(sheet.assign(id=sheet["id"] + 1), tmp_path / "queue.csv"))
    assert apply(run, saved(sheet, tmp_path / "queue.csv")).new == 6


@pytest.mark.sqlite
def test_a_class_called_unknown_is_that_class(tmp_path):
    classes = Classes(2, ("known", "Unknown"))
    (path := tmp_path / "a.csv").write_text(
        f"record,label\n1,unknown\n2,{classes.spelling(UNKNOWN)}"
    )
    assert [answer.label for answer in sheets.read(path, classes)[0]] == [1, UNKNOWN]


def test_a_reports_decisions_find_their_inputs(run, random, tmp_path):
    """Both days have the ids 0 to 59, and the third file was never recorded."""
    days = [Inputs.drawn(random, 60) for _ in range(3)]
    run.record(days[0], 0)
    run.record(days[1], 0)
    first, never = run.assess(days[0]), run.assess(days[2])
    doubtful = int(first.accepted.argmin())
    accepted = int(np.where(first.accepted, first.confidence, 1).argmin())
    new = int(never.confidence.argmin())
    rows = [
        f"{row},{NAMES[x.prediction[row]]},{x.confidence[row]:.6f},dog"
        for x, row in ((first, doubtful), (first, accepted), (never, new))
    ]
    (path := tmp_path / "decisions.csv").write_text(
        "\n".join(["id,prediction,confidence,label", *rows])
    )
    assert apply(run, path) == Applied(new=3, not_queued=2)
    assert answers(run) == {doubtful + 1: 3, accepted + 1: 3, 121: 3}
    assert apply(run, path) == Applied(repeated=3)
    assert len(run.journal.records()) == 120
    assert len(run.journal.spot_checks()) == 0
    path.write_text("id,label\n5,dog\n")
    with pytest.raises(Error, match='row 2: the id "5" fits the records 6, 66'):
        apply(run, path)


@pytest.mark.sqlite
def test_a_sheet_that_cannot_be_checked_is_not_overwritten(tmp_path):
    (text := tmp_path / "a.csv").write_bytes("record,text,label\n1,café,ant\n".encode("cp1252"))
    book = openpyxl.Workbook()
    for row in (["record", "label"], [1, "ant"]):
        book.active.append(row)
    book.copy_worksheet(book.active)
    book.save(tmp_path / "a.xlsx")
    for path, cause in [(text, "not utf-8"), (tmp_path / "a.xlsx", "has the sheets")]:
        with pytest.raises(Error, match=f"may have answers.*{cause}"):
            sheets.protect(path, "layerknn review", {1})
    for content in ("", "a,b\n1,2\n", "record,label\n1,\n2,ant\n"):
        text.write_text(content)
        sheets.protect(text, "layerknn review", {1})


def test_python_writes_the_sheet_and_the_reviews_and_loses_no_answer(run, sheet, tmp_path):
    path = tmp_path / "queue.csv"
    assert len(run.sheet(path, limit=4)) == len(pd.read_csv(path)) == 4
    pd.read_csv(path).assign(label="bee").to_csv(path, index=False)
    with pytest.raises(Error, match=r"not in the journal yet.*review_file"):
        run.sheet(path)
    assert str(run.review_file(str(path))) == "Stored 4 answers."
    assert len(run.sheet(path)) == 2
    run.write_reviews(path)
    assert pd.read_csv(path)["label"].tolist() == ["bee"] * 4
    assert run.journal_info().items() >= {"records": 6, "open": 2, "answered": 4}.items()
    with pytest.raises(Error, match=r"must end in \.csv"):
        run.write_reviews(run.repository.path / "manifest.json")
    with pytest.raises(Error, match="no file"):
        run.review_file(tmp_path / "misspelt.csv")
