"""What `Monitor.report` puts into the file, and what it leaves out."""

import itertools

import numpy as np
import pytest
import torch

import layerknn as lk
from layerknn.web import cards
from layerknn.web.pages import as_json
from layerknn.web.report import Limits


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
    monkeypatch.setattr(cards, "MOST_WORK", 1)
    monkeypatch.setattr(cards, "LEAST_ROWS", 100)
    path = monitor.report(test_data["inputs"][:2], tmp_path / "report.html")
    data = content(path)
    assert (data["audit"]["audited"], data["audit"]["rows"]) == (100, 300)
    behind = [row for entry in data["queue"] for layer in entry["layers"] for row in layer["rows"]]
    assert all("flagged" in data["rows"][row] for row in behind)


@pytest.mark.parametrize("rows", [1, 30])
def test_a_run_without_suspects_or_errors_has_a_report(model, content, tmp_path, rows):
    labels = torch.arange(30) % 3
    clean = 3 * torch.eye(3, 4)[labels] + torch.rand(30, 4, generator=torch.manual_seed(0)), labels
    monitor = lk.Monitor.build(model, (clean[0][:rows], labels[:rows]), tmp_path / "run")
    later = clean[0] + 0.5, labels
    path = monitor.fit((clean[0] + 0.25, labels), k=1).report(later, tmp_path / "report.html")
    assert content(path)["suspects"] == []
    assert "at least 2 wrong" in path.read_text("utf-8")


def test_every_prediction_that_fits_has_its_evidence(report, content):
    queue = content(report)["queue"]
    assert len(queue) == 400
    assert all("layers" in entry and "text" in entry for entry in queue)


def test_the_examples_of_a_choice_are_neighbours_of_its_class(report, content, monitor, test_data):
    data, result = content(report), monitor.assess(test_data)
    for entry in data["queue"][:20]:
        one = result[entry["index"]]
        offered = [choice["class"] for choice in entry["choices"]]
        assert offered[0] == one.prediction[0]
        assert one.second_opinion[0] in offered[:2]
        for choice in entry["choices"]:
            among = set(one.table.ids[one.table.labels == choice["class"]].tolist())
            shown = {data["rows"][row]["id"] for row in choice["rows"]}
            assert {data["rows"][row]["label"] for row in choice["rows"]} == {choice["class"]}
            assert bool(shown & among) == (shown <= among) == ("far" not in choice)
            assert len(shown) == (min(len(among), 5) or 5)
    assert any("far" in choice for entry in data["queue"][:20] for choice in entry["choices"])


def test_the_short_list_grows_by_the_prediction_set():
    likeliest = [3, 7, 1, 2, 4, 9, 8]
    assert cards.short_list([7, 3], likeliest) == [7, 3, 1, 2, 4]
    assert cards.short_list([7, 3], likeliest, [3, 8, 9, 20]) == [7, 3, 1, 2, 4, 9, 8, 20]
    assert len(cards.short_list([7, 3], likeliest, range(100))) == 9


def test_a_full_page_drops_the_least_wanted(monitor, test_data, content, tmp_path, monkeypatch):
    monkeypatch.setattr("layerknn.web.report.LIMITS", Limits(listed=320, size=110_000))
    path = monitor.report(test_data, tmp_path / "report.html")
    data = content(path)
    assert 105_000 < len(as_json(data).encode()) < 112_000
    assert "samples further down are left out" in path.read_text("utf-8")
    assert 320 <= len(data["queue"]) < 330
    detailed = [entry for entry in data["queue"] if "layers" in entry]
    assert 1 < len(detailed) < 100
    assert all("text" in entry for entry in data["queue"] if "layers" in entry or "review" in entry)
    usual = ["layers" in entry for entry in data["queue"] if "unlike" not in entry]
    assert usual == sorted(usual, reverse=True)
    assert all("text" in data["rows"][layer["rows"][0]] for layer in detailed[0]["layers"])


def test_a_report_can_leave_stored_previews_out(monitor, test_data, tmp_path):
    path = monitor.report(test_data, tmp_path / "new" / "report.html", previews=False)
    assert "número" not in path.read_text("utf-8")


def test_a_build_resumed_without_previews_keeps_none(model, tmp_path, monkeypatch):
    monkeypatch.setattr("layerknn.monitor.build.LONGEST_CHECKPOINT_SECONDS", 0)
    batches = [(torch.rand(5, 4), torch.arange(5) % 3) for _ in range(4)]

    def interrupted():
        yield from itertools.islice(batches, 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(model, interrupted(), tmp_path)
    with pytest.warns(UserWarning, match="previews"):
        repository = lk.Monitor.build(model, batches, tmp_path, previews=False).repository
    assert repository._previews(repository.ids) == [b""] * 20


def test_large_ids_are_not_rounded(monitor, content, tmp_path):
    batch = {"inputs": torch.ones(1, 4), "id": [2**62 + 1]}
    (entry,) = content(monitor.report(batch, tmp_path / "report.html"))["queue"]
    assert (entry["id"], entry["fields"]) == ("4611686018427387905", [["", "1"]] * 4)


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
