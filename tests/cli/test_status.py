import json

import pandas as pd
import pytest


@pytest.fixture
def faded(files, tmp_path):
    frame = pd.read_csv(files / "test.csv")
    frame.iloc[:, 2:] *= 0.3
    frame.drop(columns="label").to_csv(path := tmp_path / "faded.csv", index=False)
    return path


def test_a_batch_is_judged_with_its_labels_and_not_stored(cli, run, files):
    before = sorted(run.iterdir())
    found = cli.json("status", run, files / "test.csv")
    assert (found["drift"], found["alert"]) == (False, False)
    assert found["error_rate"]["labels"] == found["inputs"] > 100
    assert sorted(run.iterdir()) == before


def test_an_alert_has_its_own_exit_status_and_still_writes_the_page(cli, run, faded, tmp_path):
    result = cli("status", run, faded, "--out", tmp_path / "status.html", status=3)
    assert "have drifted" in result.stdout
    assert "drift" in (tmp_path / "status.html").read_text()


def test_the_journal_is_read_without_data(cli, run, faded):
    assert "No inputs were recorded" in cli("status", run).stdout
    cli("assess", run, faded, "--record")
    found = json.loads(cli("status", run, "--json", "--since", "1d", status=3).stdout)
    assert (found["source"], found["drift"], found["budget"]) == ("journal", True, "unknown")
    assert not found["error_rate"]["labelled"]


def test_mistakes_are_not_taken_for_alerts_or_for_calm(cli, run, faded, tmp_path):
    assert "--since must be a date" in cli.refusal("status", run, "--since", "lately")
    assert "no journal" in cli.refusal("status", run, "--journal", tmp_path / "misspelt.sqlite")
    cli("status", run, faded, "--since", "1d", status=2)
    (run / "detector.json").unlink()
    assert "no detector" in cli.refusal("status", run)


def test_the_status_of_a_pool_tells_how_far_it_is(cli, files, tmp_path):
    names = ["--class-names", "eight,nine,three"]
    cli("label", files / "heldout.npz", *names, "--no-app", "--out", tmp_path / "run")
    said = cli("status", tmp_path / "run")  # There is no detector yet, which is no failure.
    assert "People have labelled 0 of the 250" in said.stdout
