import io
import json
import subprocess
import sys

import click
import numpy as np
import onnx
import pandas as pd
import pytest

import layerknn as lk
from layerknn.cli import main, output
from layerknn.core.errors import Either, Option
from layerknn.data.tables import writers
from layerknn.monitor import pipeline


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_help_imports_nothing_heavy():
    script = """
import sys
from layerknn.cli import main
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
assert not {"numpy", "pandas", "pyarrow", "PIL", "torch"} & set(sys.modules)
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    for name in set(main.commands) - {"demo"}:
        assert f"  layerknn {name} " in shown.stdout


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", "pipe", "json"])
def test_assess_writes_what_the_library_finds(
    cli, fitted, files, digits, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 50)
    arguments = ["assess", fitted, files / "test.csv"]
    if suffix == "json":
        found = pd.DataFrame(cli.json(*arguments))
    elif suffix == "pipe":
        found = pd.read_csv(io.StringIO(cli(*arguments).stdout), dtype={"id": str})
    else:
        out = tmp_path / f"it's [1]{suffix}"
        assert "most doubtful" in cli(*arguments, "--out", out).stdout
        assert list(tmp_path.iterdir()) == [out]
        if suffix == ".parquet":
            found = pd.read_parquet(out)
        elif suffix == ".jsonl":
            found = pd.DataFrame(map(json.loads, out.read_text().splitlines()))
        else:
            found = pd.read_csv(out, sep="\t" if suffix == ".tsv" else ",", dtype={"id": str})
    monitor = lk.Monitor.open(fitted, files / "linear.onnx")
    expected = monitor.assess(digits.inputs[digits.parts["test"]]).to_frame()
    for column in ("prediction_set", "prediction_set_names"):
        found[column] = [json.loads(x) if isinstance(x, str) else list(x) for x in found[column]]
    found["problem"] = ["" if pd.isna(x) else x for x in found["problem"]]
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-9)
    assert list(found.id) == list(table(files / "test.csv").id)
    assert list(found.prediction_name) == [digits.names[i] for i in digits.prediction[400:]]
    assert list(found.prediction_set_names) == [
        [digits.names[i] for i in x] for x in found.prediction_set
    ]


def test_later_files_may_have_fewer_classes_and_other_column_orders(cli, fitted, files, tmp_path):
    frame = table(files / "test.csv")
    frame = frame[frame.label != "eight"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame[frame.columns[::-1]].to_parquet(tmp_path / "b.parquet")
    found = cli.json("evaluate", fitted, tmp_path / "a.csv")
    assert found["scores"] == cli.json("evaluate", fitted, tmp_path / "b.parquet")["scores"]
    predicted = [row["prediction_name"] for row in cli.json("assess", fitted, tmp_path / "a.csv")]
    assert found["errors"] == (frame.label != predicted).sum()
    assert {"softmax", "layerknn"} <= {row["score"] for row in found["scores"]}
    assert "hidden" in cli("evaluate", fitted, tmp_path / "a.csv").stdout


def test_an_archive_gives_the_same_run_as_a_table(cli, fitted, files, tmp_path):
    cli("build", files / "linear.onnx", files / "train.npz", "--out", tmp_path, "--batch-size", 149)
    cli(
        "fit", tmp_path, files / "heldout.npz", "--max-risk", 0.1, "--coverage", 0.9, "--threads", 1
    )
    ours = pd.DataFrame(cli.json("assess", tmp_path, files / "test.npz"))
    theirs = pd.DataFrame(cli.json("assess", fitted, files / "test.csv"))
    np.testing.assert_allclose(ours.error_probability, theirs.error_probability, rtol=1e-3)
    assert list(ours.id) == list(range(len(ours)))


def test_a_wrong_class_order_is_noticed(cli, files, tmp_path):
    arguments = ["build", files / "linear.onnx", files / "train.csv", "--class-names"]
    refusal = cli.refusal(*arguments, "three,eight,nine", "--out", tmp_path / "a")
    assert 'in the order "eight", "nine", "three"' in refusal
    assert "Warning" not in cli(*arguments, "eight,nine,three", "--out", tmp_path / "b").stderr
    assert "--class-names has 2 names" in cli.refusal(
        *arguments, "eight,nine", "--out", tmp_path / "c"
    )
    assert '"three" is not one of' in cli.refusal(
        *arguments, "eight,nine,Tree", "--out", tmp_path / "c"
    )
    assert not (tmp_path / "c").exists()


def test_info_describes_the_run(cli, fitted, files, digits):
    facts = cli.json("info", fitted)
    assert (facts["samples"], facts["class_names"]) == (150, digits.names)
    assert facts["settings"]["model"] == str(files / "linear.onnx")
    assert (facts["detector"]["max_risk"], facts["detector"]["coverage"]) == (0.1, 0.9)
    assert "At most 10% of those predictions are wrong" in cli("info", fitted).stdout


def test_verify_names_a_damaged_file(cli, run):
    assert cli.json("verify", run)["intact"]
    (run / "detector.json").write_text("{")
    assert "detector.json" in cli.refusal("verify", run)
    shard = next(run.glob("shards/*layer0*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    assert shard.name in cli.refusal("verify", run)
    result = json.loads(cli("verify", run, "--json", status=1).stdout)
    assert (result["intact"], shard.name in result["error"]) == (False, True)


def test_relabel_does_not_need_the_detector(cli, run, tmp_path):
    (run / "detector.json").write_text("{")
    (tmp_path / "fixes.csv").write_text("id,label\n000,nine\n")
    assert cli.json("relabel", run, tmp_path / "fixes.csv") == {"rows": 1, "changed": 1}


def test_rows_of_no_class_keep_their_label_through_audit_and_relabel(cli, run, tmp_path):
    lk.Repository.open(run).relabel(["000", "001", "002"], [lk.UNKNOWN, lk.UNKNOWN, "nine"])
    cli("audit", run, "--out", tmp_path / "audit.csv")
    labels = table(tmp_path / "audit.csv").set_index("id").label
    assert labels[["000", "001", "002"]].tolist() == ["unknown", "unknown", "nine"]
    assert cli.json("relabel", run, tmp_path / "audit.csv")["changed"] == 0


def test_an_older_audit_does_not_undo_a_later_correction(cli, run, tmp_path):
    cli("audit", run, "--out", sheet := tmp_path / "audit.csv")
    repository = lk.Repository.open(run)
    repository.relabel(["000"], [label := (repository.labels[0] + 1) % 3])
    assert "would undo a correction" in cli.refusal("relabel", run, sheet)
    assert lk.Repository.open(run).labels[0] == label
    table(sheet).drop(columns="audited_label").to_csv(sheet, index=False)
    assert cli.json("relabel", run, sheet)["changed"] == 1


def test_audit_relabel_and_calibrate_make_a_loop(cli, run, files, tmp_path):
    fixes = tmp_path / "fixes.csv"
    fixes.write_text("id,label\n000,nine\n001,three\n")
    before = lk.Repository.open(run).labels
    assert cli.json("relabel", run, fixes) == {"rows": 2, "changed": 2}
    assert not cli.json("info", run)["detector"]["up_to_date"]
    stale = cli("assess", run, files / "test.csv")
    assert "void" in stale.stderr
    assert not any(row["accepted"] for row in cli.json("assess", run, files / "test.csv"))

    cli("audit", run, "--out", fixes)
    suspects = table(fixes)
    assert "000" in set(suspects.id[:3])
    wrong = suspects.id.isin(["000", "001"])
    suspects.loc[wrong, "label"] = suspects.suggested_label
    suspects.to_csv(fixes, index=False, sep=";")
    assert cli.json("relabel", run, fixes) == {"rows": 150, "changed": 2}
    np.testing.assert_array_equal(lk.Repository.open(run).labels, before)

    detector = cli.json("calibrate", run, files / "test.csv")["detector"]
    assert (detector["up_to_date"], detector["max_risk"]) == (True, 0.1)
    assert any(row["accepted"] for row in cli.json("assess", run, files / "test.csv"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,nine", 'no id "1"'),
        ("001,nein", '"nein" is not one of'),
        ("001, ", "the label is empty"),
        ("000,eight", "another label"),
    ],
)
def test_a_bad_correction_changes_nothing(cli, run, fitted, tmp_path, row, message):
    (tmp_path / "fixes.csv").write_text(f"id,label\n000,nine\n{row}\n")
    refusal = cli.refusal("relabel", run, tmp_path / "fixes.csv")
    assert "fixes.csv, row 3" in refusal
    assert message in refusal
    np.testing.assert_array_equal(lk.Repository.open(run).labels, lk.Repository.open(fitted).labels)


@pytest.mark.parametrize("suffix", writers.SUFFIXES)
def test_formulas_stay_text_and_come_back_unchanged(cli, tmp_path, suffix):
    ids = ["=1+1", "'=1+1", "+a", "-a", "@a", " =a", "\ta", "'a", "a", "-5", "007", "a,\n=b"]
    repository = lk.Repository.create(tmp_path / "run", class_names=["=x", "'=x"])
    repository.add({"fc": np.arange(24.0).reshape(12, 2)}, [0, 1] * 6, ids)
    out = tmp_path / f"out{suffix}"
    cli("audit", tmp_path / "run", "--out", out)
    if suffix == ".csv":
        cells = table(out).to_numpy().ravel()
        assert {cell for cell in cells if cell.lstrip()[0] in "=+-@"} == {"-5"}
    assert cli.json("relabel", tmp_path / "run", out) == {"rows": 12, "changed": 0}
    repository.relabel(ids, [1, 0] * 6)
    assert "would undo a correction" in cli.refusal("relabel", tmp_path / "run", out)


def test_a_condensed_run_is_a_run(cli, fitted, files, tmp_path):
    small = tmp_path / "small"
    assert cli.json("condense", fitted, "--fraction", 0.4, "--out", small)["samples"] == 60
    assert "layerknn fit" in cli.refusal("assess", small, files / "test.csv")
    cli("fit", small, files / "heldout.csv", "-k", 5)
    assert cli.json("assess", small, files / "test.csv")[0]["id"] == "400"


def test_the_report_names_features_and_uses_only_labels_that_fit(cli, fitted, files, tmp_path):
    out = tmp_path / "report.html"
    assert "Warning" not in cli("report", fitted, files / "test.csv", "--out", out).stderr
    assert "p12" in out.read_text()
    table(files / "test.csv").assign(label="unknown").to_csv(tmp_path / "new.csv", index=False)
    assert "labels are not used" in cli("report", fitted, tmp_path / "new.csv", "--out", out).stderr


def test_previews_can_be_left_out(cli, files, tmp_path):
    for name, flags in (("with", []), ("without", ["--no-previews"])):
        cli("build", files / "linear.onnx", files / "train", "--out", tmp_path / name, *flags)
        repository = lk.Repository.open(tmp_path / name)
        assert all(repository._previews(repository.ids)) == (not flags)


def test_the_search_mode_is_remembered(cli, run, files):
    fitted = cli.json("fit", run, files / "heldout.csv", "--max-risk", 0.1, "--approximate")
    assert fitted["detector"]["approximate"]
    assert any(row["accepted"] for row in cli.json("assess", run, files / "test.csv"))
    exact = json.loads(cli("assess", run, files / "test.csv", "--exact", "--json").stdout)
    assert not any(row["accepted"] for row in exact)


def test_a_cluster_gives_the_same_verdicts(cli, fitted, files, tmp_path):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        scheduler = ["--scheduler", cluster.scheduler_address]
        cli("build", files / "linear.onnx", files / "train.csv", "--out", tmp_path, *scheduler)
        found = cli.json("assess", fitted, files / "test.csv", *scheduler)
    assert found == cli.json("assess", fitted, files / "test.csv")
    assert list(lk.Repository.open(tmp_path).ids) == list(lk.Repository.open(fitted).ids)


def test_a_run_of_a_loaded_model_needs_its_model(cli, files, digits, tmp_path):
    lk.Monitor.build(
        onnx.load(files / "linear.onnx"), (digits.inputs[:50], digits.labels[:50]), tmp_path
    )
    assert "--model" in cli.refusal("fit", tmp_path, files / "heldout.npz")
    cli("fit", tmp_path, files / "heldout.npz", "--model", files / "linear.onnx")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"version": 4}, "newer"),
        ({"version": 1, "model": 5}, "damaged"),
        ({"version": 1, "std": [0]}, "damaged"),
        ({"version": 1, "image_size": [10**9, 1]}, "damaged"),
        ({"version": 1, "colour": "red"}, "damaged"),
        ({"version": 1, "input_kind": "sound"}, "damaged"),
        ({"version": 1, "mean": [0, 1]}, "damaged"),
        ([], "damaged"),
    ],
)
def test_stored_settings_are_checked(cli, run, files, stored, message):
    with lk.Repository.open(run)._transaction() as change:
        change.metadata.update(cli=stored)
    assert message in cli.refusal("assess", run, files / "test.csv")


def test_a_repository_of_arrays_is_refused_in_the_command_lines_words(cli, files, tmp_path):
    lk.Repository.create(tmp_path / "run").add({"a": np.eye(2)}, [0, 1])
    model = files / "linear.onnx"
    said = cli.refusal("fit", tmp_path / "run", files / "test.csv", "--model", model)
    assert "filled from arrays" in said
    assert "layerknn build" in said


def test_a_failure_leaves_the_users_files_alone(cli, fitted, files, tmp_path):
    data, out = tmp_path / "new.csv", tmp_path / "out.csv"
    data.write_text((files / "test.csv").read_text() + "broken\n")
    out.write_text("mine")
    assert "fewer cells" in cli.refusal("assess", fitted, data, "--out", out)
    assert "would overwrite" in cli.refusal("assess", fitted, out, "--out", out)
    assert "not empty" in cli.refusal(
        "build", files / "linear.onnx", files / "train.csv", "--out", tmp_path
    )
    assert out.read_text() == "mine"
    assert "must end in" in cli("audit", fitted, "--out", tmp_path / "a.doc", status=2).stderr
    assert "no folder" in cli("audit", fitted, "--out", tmp_path / "a/b.csv", status=2).stderr


def test_a_run_from_arrays_is_told_how_to_read_tables_and_images(cli, files, digits, tmp_path):
    run, data = tmp_path / "run", tmp_path / "reversed.csv"
    cli("build", files / "linear.onnx", files / "train.npz", "--out", run)
    cli("fit", run, files / "heldout.npz")
    frame = table(files / "test.csv")
    frame[frame.columns[::-1]].to_csv(data, index=False)
    assert 'taken by position: "p63", "p62"' in cli("assess", run, data).stderr
    named = cli("assess", run, data, "--feature-columns", ",".join(frame.columns[2:]), "--json")
    assert "Warning" not in named.stderr
    found = [row["confidence"] for row in json.loads(named.stdout)]
    np.testing.assert_allclose(found, digits.confidence[400:], rtol=1e-4)

    for row in cli.json("assess", run, files / "test", "--mean", 0.5, "--std", 2):
        inputs = (digits.inputs[int(row["id"][-7:-4])] - 0.5) / 2
        odds = np.exp(digits.weights @ inputs + digits.bias)
        assert row["confidence"] == pytest.approx(odds.max() / odds.sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("layers {model}", "--mean 1"),
        ("layers {model}", "--max-length 5"),
        ("layers {model}", "--label-column a"),
        ("assess {run} {files}/test.csv", "--sheet a"),
        ("assess {run} {files}/test.csv", "--std 2"),
        ("assess {run} {files}/test.npz", "--encoding cp1252"),
        ("assess {run} {files}/test.npz", "--feature-columns a,b"),
        ("assess {run} {files}/test", "--id-column a"),
        ("layers {model} {files}/test.csv --image-column id", "--text-column id"),
        ("fit {run} {files}/heldout.csv --coverage 0.9", "--confidence-level 0.5"),
    ],
)
def test_an_option_without_effect_is_refused(cli, run, files, command, option):
    places = {"model": files / "linear.onnx", "run": run, "files": files}
    words = [word.format(**places) for word in command.split()]
    assert f"{option.split()[0]} has no effect" in cli.refusal(*words, *option.split())


def test_a_confidence_level_needs_a_risk_from_the_option_or_the_run(cli, run, files):
    arguments = ["calibrate", run, files / "test.csv", "--confidence-level", 0.5]
    assert cli.json(*arguments)["detector"]["confidence_level"] == 0.5
    cli("fit", run, files / "heldout.csv", "--coverage", 0.9)
    assert "has no effect without --max-risk" in cli.refusal(*arguments)


def test_a_file_of_names_that_cannot_be_read_says_why(cli, files, tmp_path):
    arguments = ["build", files / "linear.onnx", files / "train.csv", "--out", tmp_path / "run"]
    (tmp_path / "names").write_text("eight\nnine\nthree\n", "utf-16")
    for option, name, message in (
        ("--class-names", "names", "is not UTF-8"),
        ("--class-names", "nmaes", "There is no file"),
        ("--layers", "layers.txt", "There is no file"),
    ):
        assert message in cli(*arguments, option, tmp_path / name, status=2).stderr


@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        (["keep ", Option("max_risk", 0.02), ", so"], "keep --max-risk 0.02, so"),
        ([Option("method", "paper"), " learns"], "--method paper learns"),
        (["Build without ", Option("client"), "."], "Build without --scheduler."),
        (["First: ", lk.Error(Either("call fit", "run layerknn fit"))], "First: run layerknn fit"),
        (["runs/k=5 is not empty"], "runs/k=5 is not empty"),
        (['no class "top k=3"'], 'no class "top k=3"'),
    ],
)
def test_the_librarys_advice_names_options(advice, shown):
    with pytest.raises(click.ClickException) as refusal, output.for_people():
        raise lk.Error(*advice)
    assert refusal.value.message == shown
