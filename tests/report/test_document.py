"""What `Monitor.report` puts into the file, and what it leaves out."""

import itertools

import numpy as np
import pytest
import torch

import layerknn as lk
from layerknn.monitor import building
from layerknn.report import audit, document
from layerknn.report.content import as_json
from layerknn.repository import folder_of


def test_texts_can_be_searched_in_the_file(report):
    page = report.read_text(encoding="utf-8")
    assert "test número 17 " in page
    assert "train número 0 " in page


def test_the_suspects_are_the_audits_with_their_neighbours(report, monitor, content):
    data = content(report)
    suspects = [data["rows"][suspect["row"]] for suspect in data["suspects"][:3]]
    assert sorted((row["id"], row["label"], row["suggested"]) for row in suspects) == [
        ("-train0</script>", 1, 0),
        ("-train1</script>", 2, 1),
        ("-train2</script>", 0, 2),
    ]
    assert all(suspect["row"] not in suspect["rows"] for suspect in data["suspects"])
    flagged = lk.audit_labels(monitor.repository).query("flagged")["id"]
    assert {row["id"] for row in data["rows"] if row["flagged"]} == set(flagged)


def test_a_large_repository_is_audited_in_part(monitor, test_data, content, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "MOST_WORK", 1)
    monkeypatch.setattr(audit, "LEAST_ROWS", 100)
    path = monitor.report(test_data["inputs"][:2], tmp_path / "report.html")
    assert "audit covers 100 of its 300 training rows" in " ".join(path.read_text("utf-8").split())
    data = content(path)
    behind = [row for entry in data["queue"] for layer in entry["layers"] for row in layer["rows"]]
    assert all("flagged" in data["rows"][row] for row in behind)


@pytest.mark.parametrize("rows", [1, 30])
def test_a_run_without_suspects_or_errors_has_a_report(model, content, tmp_path, rows):
    labels = torch.arange(30) % 3
    clean = 3 * torch.eye(3, 4)[labels] + torch.rand(30, 4, generator=torch.manual_seed(0)), labels
    monitor = lk.Monitor.build(model, (clean[0][:rows], labels[:rows]), tmp_path / "run")
    later = clean[0] + 0.5, labels
    path = monitor.fit(later, k=1).report(later, tmp_path / "report.html")
    assert content(path)["suspects"] == []
    assert "at least 2 wrong" in path.read_text("utf-8")


def test_a_full_page_drops_the_least_wanted(monitor, test_data, content, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "LIMITS", document.LIMITS._replace(listed=320))
    whole = len(as_json(content(monitor.report(test_data, tmp_path / "all.html"))))
    monkeypatch.setattr(document, "LIMITS", document.LIMITS._replace(size=whole - 15_000))
    path = monitor.report(test_data, tmp_path / "report.html")
    data = content(path)
    assert len(as_json(data)) < whole - 14_000
    assert "samples further down are left out" in path.read_text("utf-8")
    assert 320 <= len(data["queue"]) < 330
    assert all("text" in entry for entry in data["queue"] if "layers" in entry)
    assert all("text" in data["rows"][layer["rows"][0]] for layer in data["queue"][0]["layers"])
    assert not all("text" in row for row in data["rows"])


def test_a_report_can_leave_stored_previews_out(monitor, test_data, tmp_path):
    path = monitor.report(test_data, tmp_path / "new" / "report.html", previews=False)
    assert "número" not in path.read_text("utf-8")


def test_a_build_resumed_without_previews_keeps_none(model, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "LONGEST_CHECKPOINT_SECONDS", 0)
    batches = [(torch.rand(5, 4), torch.arange(5) % 3) for _ in range(4)]

    def interrupted():
        yield from itertools.islice(batches, 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(model, interrupted(), tmp_path)
    with pytest.warns(UserWarning, match="previews"):
        repository = lk.Monitor.build(model, batches, tmp_path, previews=False).repository
    assert folder_of(repository).rows.previews(repository.ids) == [b""] * 20


def test_large_ids_are_not_rounded(monitor, content, tmp_path):
    batch = {"inputs": torch.ones(1, 4), "id": [2**62 + 1]}
    (entry,) = content(monitor.report(batch, tmp_path / "report.html"))["queue"]
    assert (entry["id"], entry["numbers"]) == ("4611686018427387905", "1 1 1 1")


@pytest.mark.parametrize("name", ["manifest.json", "."])
def test_only_an_html_file_is_written(monitor, test_data, name):
    with pytest.raises(lk.Error, match=r"report\.html"):
        monitor.report(test_data, monitor.repository.path / name)
    monitor.repository.verify()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(torch.ones(0, 4), "no samples"), ((torch.ones(2, 4), np.array([0, 7])), "7")],
)
def test_bad_data_leaves_the_last_report(monitor, tmp_path, data, cause):
    (path := tmp_path / "report.html").write_text("last")
    with pytest.raises(lk.Error, match=cause):
        monitor.report(data, path)
    assert path.read_text() == "last"
