import csv
import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs
from layerknn.cli import main
from layerknn.web import hosting

FEATURES = list("abcdefgh")


def table(path, inputs, first=0):
    """With the model's answers in the column `said`, so that no model is loaded."""
    frame = pd.DataFrame(inputs.points, columns=FEATURES)
    frame["said"] = np.array(NAMES)[inputs.outputs.argmax(axis=1)]
    frame["label"] = np.array([*NAMES, "unknown", ""])[inputs.labels]
    frame.insert(0, "id", [f"t{first + x}" for x in range(len(frame))])
    frame.to_csv(path, index=False)
    return path


def layerknn(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(*arguments):
    return json.loads(layerknn(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("commands"), np.random.default_rng(0)
    train, held = (table(folder / x, Inputs.drawn(random, 500)) for x in ("a.csv", "b.csv"))
    layerknn("build", "column:said", train, "--out", folder / "run")
    layerknn("fit", folder / "run", held, "--max-risk", 0.05, "-k", 10)
    return folder / "run"


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "run")


def fill_in(sheet, data):
    truth = pd.read_csv(data, index_col="id")["label"]
    frame = pd.read_csv(sheet)
    assert frame["label"].isna().all()
    frame.assign(label=truth[frame["id"]].to_numpy()).to_csv(sheet, sep=";", index=False)
    return len(frame)


@pytest.mark.slow
def test_from_recording_to_learning_and_erasing(folder, tmp_path, random):
    data, sheet = table(tmp_path / "new.csv", Inputs.drawn(random, 800)), tmp_path / "queue.csv"
    out = tmp_path / "out.csv"
    assert not answer("assess", folder, data, "--record", "--spot-check", 0.5, "--out", out)[
        "drift"
    ]
    layerknn("queue", folder, "--out", sheet)
    count = fill_in(sheet, data)
    assert (
        "answers that are not in the journal"
        in layerknn("queue", folder, "--out", sheet, code=1).stderr
    )
    applied = answer("review", folder, sheet, "--reviewer", "Ada")
    assert (applied["new"], applied["open"]) == (count, 0)
    assert "The queue is empty" in layerknn("queue", folder, "--out", sheet).stdout

    said = layerknn("learn", folder).stdout
    assert "Spot checks hold the accepted answers" in said
    learnt = lk.Repository.open(folder).ids[500 + 500 :]
    assert f"Stored {len(learnt)} reviewed inputs" in said
    assert "No answer is new" in layerknn("learn", folder).stdout
    assert answer("learn", folder, "--undo") == {"removed": 500 + len(learnt)}
    assert answer("learn", folder)["stored"] == len(learnt) > 0

    facts = answer("journal", folder, "--limit", "1.5 GB", "--out", out)
    assert (facts["records"], facts["answered"], facts["limit"]) == (800, count, 1_500_000_000)
    name = pd.read_csv(out, index_col="record")["id"][int(learnt[0].removeprefix("review-"))]
    assert answer("erase", folder, name) == {"records": 1, "rows": 1}
    assert "no input with the id" in layerknn("erase", folder, name, code=1).stderr


def test_each_suggested_command_works_as_printed(folder, tmp_path, random):
    def suggested(result):
        return shlex.split(result.stdout.splitlines()[-1].partition("run: layerknn ")[2])

    folder, sheet = folder.rename(tmp_path / "my run"), tmp_path / "Ada's queue.csv"
    data, out = table(tmp_path / "new.csv", Inputs.drawn(random, 600)), tmp_path / "out.csv"
    elsewhere = ["--journal", str(tmp_path / "other journal.sqlite")]
    said = layerknn(
        "assess", folder, data, "--record", "--spot-check", 0.5, "--out", out, *elsewhere
    )
    assert suggested(said) == ["review", str(folder), *elsewhere]
    review = suggested(layerknn("queue", folder, "--out", sheet, *elsewhere))
    assert f"the queue's {fill_in(sheet, data)} open items" in said.stdout
    applied = layerknn(*review)
    assert "The queue is empty." in applied.stdout
    assert answer(*suggested(applied))["stored"] > 0


def test_assess_gives_record_numbers_or_fails(folder, tmp_path, random):
    data, out = table(tmp_path / "new.csv", Inputs.drawn(random, 20)), tmp_path / "out.csv"
    (folder / "journal.sqlite").write_bytes(b"no database" * 100)
    result = layerknn("assess", folder, data, "--record", "--out", out, code=1)
    assert "No input was recorded" in result.stderr
    assert not out.exists()
    (folder / "journal.sqlite").unlink()
    for _ in range(2):
        layerknn("assess", folder, data, "--record", "--out", out)
        assert pd.read_csv(out)["record"].tolist() == [*range(1, 21)]


def test_the_export_of_a_table_has_its_columns_and_the_models_answers(folder, tmp_path, random):
    data, out = table(tmp_path / "new.csv", Inputs.drawn(random, 20)), tmp_path / "out.csv"
    layerknn("assess", folder, data, "--record", "--spot-check", 1, "--out", out)
    layerknn("queue", folder, "--out", sheet := tmp_path / "queue.csv")
    fill_in(sheet, data)
    layerknn("review", folder, sheet, "--reviewer", "Ada")
    layerknn("journal", folder, "--out", out)
    given, exported = pd.read_csv(data), pd.read_csv(out)
    pd.testing.assert_frame_equal(exported[list(given)], given)
    assert set(exported["reviewer"]) == {"Ada"}


def test_assess_warns_of_drift_and_keeps_columns(folder, tmp_path, random):
    inputs = Inputs.drawn(random, 200)
    data = table(tmp_path / "new.csv", Inputs(inputs.points * 2, inputs.labels))
    frame = pd.read_csv(data, dtype=str).assign(note="=007", prediction="mine")
    frame.to_csv(data, index=False)
    out = tmp_path / "out.csv"
    assert "drift" in layerknn("assess", folder, data, "--out", out, "--keep", "all").stdout.lower()
    kept = pd.read_csv(out, dtype=str)
    assert kept[["id", "a", "label"]].equals(frame[["id", "a", "label"]])
    assert (set(kept["note"]), set(kept["input_prediction"])) == ({"'=007"}, {"mine"})
    piped = layerknn("assess", folder, data, "--keep", "Note")
    assert next(csv.reader(piped.stdout.splitlines()))[:3] == ["id", "note", "prediction"]
    assert "drift" in piped.stderr.lower()
    assert 'no column "nope"' in layerknn("assess", folder, data, "--keep", "nope", code=1).stderr
    assert not list(folder.glob("journal*"))


@pytest.mark.both_databases
def test_a_reports_answers_are_learnt_once_the_model_has_seen_the_inputs(folder, tmp_path, random):
    (folder / "detector.json").unlink()
    data, decisions = table(tmp_path / "new.csv", Inputs.drawn(random, 9)), tmp_path / "d.csv"
    decisions.write_text('\ufeffid,prediction,confidence,label\r\n"t3","ant","1","unknown"\r\n')
    assert answer("review", folder, decisions)["not_queued"] == 1
    assert "1 reviewed input cannot be learnt from" in layerknn("learn", folder).stderr
    assert answer("learn", folder, "--data", data)["stored"] == 1
    assert lk.Repository.open(folder).labels[-1] == lk.UNKNOWN


def test_review_without_a_file_starts_the_app(folder, monkeypatch):
    calls = []
    monkeypatch.setattr(
        hosting, "serve_review", lambda run, announce, **more: calls.append((run, more))
    )
    layerknn("review", folder, "--port", 0, "--no-browser")
    ((run, options),) = calls
    assert run.repository.path == folder
    place = {"browser": False, "host": "127.0.0.1", "port": 0, "allow_hosts": ()}
    assert options == place | {"leads": (), "name_header": None, "second_answers": 0.05}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["assess", "FILE", "--spot-check", 0.1], 2, "--spot-check needs --record"),
        (["review", "FILE", "--port", 1], 2, "--port is for the app"),
        (["review", "--reviewer", "Ada"], 2, "--reviewer needs FILE"),
        (["review", "FILE"], 1, "has no answer"),
        (["learn", "--model", "m"], 2, "--model needs --data"),
        (["learn", "--undo"], 1, "nothing to undo"),
        (["queue", "--journal", "missing.sqlite"], 1, "There is no journal"),
        (["journal", "--limit", "12"], 2, "like 500MB"),
    ],
)
def test_what_cannot_work_is_refused(folder, tmp_path, arguments, code, message):
    (file := tmp_path / "queue.csv").write_text("record,label\n1,\n")
    command, *rest = (file if x == "FILE" else x for x in arguments)
    assert message in layerknn(command, folder, *rest, code=code).stderr
