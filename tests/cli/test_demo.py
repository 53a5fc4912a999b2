import json
import re

import pytest
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import demo_data, main


@pytest.mark.parametrize(
    ("torch", "layers"),
    [(True, "conv1 pool1 conv2 pool2 fc output"), (False, "pixels fc1 fc2 fc3")],
)
def test_the_demo_finds_errors_and_keeps_its_run(tmp_path, monkeypatch, torch, layers):
    monkeypatch.setattr(demo_data, "find_spec", lambda name: torch)
    result = CliRunner().invoke(main, ["demo", "--out", str(tmp_path / "run")])
    assert result.exit_code == 0, result.output
    auroc = dict(re.findall(r"^  (softmax|layerknn) +([\d.]+)$", result.stdout, re.MULTILINE))
    assert min(float(auroc["layerknn"]), float(auroc["softmax"])) > 0.85
    assert re.search(layers.replace(" ", " +") + r"\n.*( +\d{5}){4}\n", result.stdout)
    assert "Warning" not in result.stderr
    assert len(lk.Repository.open(tmp_path / "run")) == 800
    assert str(tmp_path / "run" / "report.html") in result.stdout.splitlines()
    assert result.stdout.splitlines()[-1].endswith(f" review {tmp_path / 'run'}")
    status = CliRunner().invoke(main, ["status", str(tmp_path / "run"), "--json"])
    found = json.loads(status.stdout)
    assert found["drift"] and found["unfamiliar"] and found["unanswered"]
    assert "data:image/webp" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def test_a_refusal_is_a_message_and_a_failure(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result = CliRunner().invoke(main, ["demo", "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "notes.txt" in result.stderr
    assert isinstance(result.exception, SystemExit)
