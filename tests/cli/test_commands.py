import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import layerknn as lk
from layerknn.cli import main, output
from layerknn.monitor import blocks


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_help_imports_nothing_heavy():
    script = """
import sys
from layerknn.cli import main
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
assert not {"numpy", "pandas", "duckdb", "PIL", "torch"} & set(sys.modules)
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
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)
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
    assert found == cli.json("evaluate", fitted, tmp_path / "b.parquet")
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
    assert (
        "predicts the label of only"
        in cli(*arguments, "three,eight,nine", "--out", tmp_path / "a").stderr
    )
    assert "Warning" not in cli(*arguments, "eight,nine,three", "--out", tmp_path / "b").stderr
    assert "--class-names has 2" in cli.refusal(*arguments, "eight,nine", "--out", tmp_path / "c")
    assert 'closest names are "Tree"' in cli.refusal(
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


def test_audit_relabel_and_calibrate_make_a_loop(cli, run, files, tmp_path):
    fixes = tmp_path / "fixes.csv"
    fixes.write_text("id,label\n000,nine\n001,2\n")
    before = lk.Repository.open(run).labels
    assert cli.json("relabel", run, fixes) == {"rows": 2, "changed": 2}
    assert not cli.json("info", run)["detector"]["up_to_date"]
    stale = cli("assess", run, files / "test.csv")
    assert "void" in stale.stderr
    assert "accepted" not in stale.stdout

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
    assert "accepted" in cli("assess", run, files / "test.csv").stdout


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,nine", 'no id "1"'),
        ("001,nein", 'closest names are "nine"'),
        ("000,eight", "another label"),
    ],
)
def test_a_bad_correction_changes_nothing(cli, run, fitted, tmp_path, row, message):
    (tmp_path / "fixes.csv").write_text(f"id,label\n000,nine\n{row}\n")
    refusal = cli.refusal("relabel", run, tmp_path / "fixes.csv")
    assert "fixes.csv, row 3" in refusal
    assert message in refusal
    np.testing.assert_array_equal(lk.Repository.open(run).labels, lk.Repository.open(fitted).labels)


@pytest.mark.parametrize("suffix", output.SUFFIXES)
def test_formulas_stay_text_and_come_back_unchanged(cli, tmp_path, suffix):
    ids = ["=1+1", "'=1+1", "+a", "-a", "@a", " =a", "\ta", "'a", "a", "-5", "007", "a,\n=b"]
    repository = lk.Repository.create(tmp_path / "run", class_names=["=x", "'=x"])
    repository.add({"fc": np.arange(24.0).reshape(12, 2)}, [0, 1] * 6, ids)
    out = tmp_path / f"out{suffix}"
    cli("audit", tmp_path / "run", "--out", out)
    if suffix == ".csv":
        cells = table(out).to_numpy().ravel()
        assert {cell for cell in cells if cell.lstrip()[0] in "=+-@"} == {"-5"}
    repository.relabel(ids, [1, 0] * 6)
    assert cli.json("relabel", tmp_path / "run", out)["changed"] == 12
    assert lk.Repository.open(tmp_path / "run").labels.tolist() == [0, 1] * 6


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
    assert "accepted" in cli.json("assess", run, files / "test.csv")[0]
    assert (
        "accepted"
        not in json.loads(cli("assess", run, files / "test.csv", "--exact", "--json").stdout)[0]
    )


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


def test_a_run_from_python_needs_its_model(cli, files, digits, tmp_path):
    lk.Monitor.build(files / "linear.onnx", (digits.inputs[:50], digits.labels[:50]), tmp_path)
    assert "--model" in cli.refusal("fit", tmp_path, files / "heldout.npz")
    cli("fit", tmp_path, files / "heldout.npz", "--model", files / "linear.onnx")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"version": 2}, "newer"),
        ({"version": 1, "model": 5}, "damaged"),
        ({"version": 1, "std": [0]}, "damaged"),
        ({"version": 1, "image_size": [10**9, 1]}, "damaged"),
        ({"version": 1, "colour": "red"}, "damaged"),
        ([], "damaged"),
    ],
)
def test_stored_settings_are_checked(cli, run, files, stored, message):
    lk.Repository.open(run)._update_metadata(cli=stored)
    assert message in cli.refusal("assess", run, files / "test.csv")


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
