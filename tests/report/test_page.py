"""The report in a real browser."""

import csv
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from playwright.sync_api import expect
from torch import nn

import layerknn as lk
from layerknn.cli import main


@pytest.fixture(scope="module")
def result(monitor, test_data):
    return monitor.assess(test_data)


def heading(index):
    return f"Input #-test{index}</script>"


def test_the_overview_counts_and_leads_to_the_queue(visit, report, result):
    page = visit(report)
    counts = [result.accepted.sum(), (~result.accepted).sum(), (result.ood_p_value <= 0.01).sum()]
    assert min(counts) > 0
    expect(page.locator(".card strong")).to_have_text([str(count) for count in counts])
    expect(page.locator("#budget")).to_contain_text("at most 10% of accepted")
    expect(page.locator("#scope")).to_contain_text("details the 300 most doubtful")
    expect(page.locator("polyline.softmax")).to_have_count(2)
    expect(page.locator("#signal tr")).to_have_count(len(result.table.layers) + 3)
    page.click(".card.review")
    expect(page.locator("#count")).to_have_text(f"{counts[1]} of 400")
    expect(page.locator("#detail .badge.review")).to_be_visible()


def test_the_keyboard_walks_the_queue_most_doubtful_first(visit, report, result):
    page = visit(report, "review")
    order = np.argsort(-result.error_probability)
    for key, place in [("k", 0), ("j", 1), ("ArrowDown", 2), ("ArrowUp", 1), ("Home", 0)]:
        page.keyboard.press(key)
        expect(page.locator("#detail h2")).to_contain_text(heading(order[place]))
    page.locator("#queue .item").last.click()
    last = page.locator("#queue .item").count()
    page.click("#more")
    assert page.locator("#queue .item").count() > last
    page.keyboard.press("/")
    page.keyboard.type("NÚMERO 399 ")
    expect(page.locator("#count")).to_have_text("1 of 400")
    expect(page.locator("#detail .badge.unlike")).to_be_visible()
    expect(page.locator("#detail .sentence")).to_be_visible()


def test_filters_combine_and_the_queue_sorts(visit, report, result):
    page = visit(report, "review")
    page.select_option("#class", label="pájaro")
    page.select_option("#verdict", "passed")
    page.select_option("#sort", "input")
    wanted = np.flatnonzero((result.prediction == 2) & result.accepted)
    expect(page.locator("#count")).to_contain_text(f"{len(wanted)} of 400")
    expect(page.locator("#detail h2")).to_contain_text(heading(wanted[0]))
    page.fill("#search", "no such text")
    expect(page.locator("#detail")).to_have_text("No prediction matches these filters.")


def test_a_prediction_shows_the_rows_of_its_table(visit, report, result, class_names):
    page = visit(report, "review")
    one = result[result.error_probability.argmax()]
    ids, labels = one.table.ids[0, :, :10].ravel(), one.table.labels[0, :, :10].ravel()
    expect(page.locator(".grid bdi")).to_have_text([f"#{key}" for key in ids])
    expect(page.locator(".grid .chip")).to_have_text([class_names[label] for label in labels])
    distances = page.locator(".facts span:last-child").all_text_contents()
    assert np.allclose(np.array(distances, float), one.table.distances[0, :, :10].ravel(), 0.01)
    expect(page.locator(".entropy")).to_have_text([f"{x:.2f}" for x in one.layer_uncertainty[0]])
    expect(page.locator(".layer .change")).to_have_count(int(one.decision_change.sum()))


def test_markup_stays_text_in_every_view(visit, report, markup):
    page = visit(report)
    for view in ("overview", "review", "audit"):
        page.click(f"nav a[href='#{view}']")
        expect(page.locator(f"#{view}-view")).to_be_visible()
        expect(page.locator(f"#{view}-view")).to_contain_text(f"dog {markup}")
    page.locator("#suspects .neighbour").first.click()
    expect(page.locator("dialog")).to_contain_text(markup)
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert page.title().endswith("layerknn report")


def test_downloaded_corrections_repair_the_repository(visit, report, monitor, tmp_path):
    page = visit(report, "audit")
    cards = page.locator(".suspect-row")
    for key in "jajajaja" + "u":
        page.keyboard.press(key)
    page.reload()
    expect(page.locator("#download")).to_have_text("Download 3 corrections")
    choice = cards.filter(has=page.locator("h3", has_text="#-train1<")).locator("select")
    choice.focus()
    choice.select_option("0")
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(file := tmp_path / "corrections.csv")
    with file.open(encoding="utf-8-sig", newline="") as lines:
        header, *rows = csv.reader(lines)
    assert header == ["id", "label"]
    assert sorted(rows) == [
        ["'-train0</script>", '\'=cat, "tabby"'],
        ["'-train1</script>", '\'=cat, "tabby"'],
        ["'-train2</script>", "pájaro"],
    ]
    run = shutil.copytree(monitor.repository.path, tmp_path / "run")
    done = CliRunner().invoke(main, ["relabel", str(run), str(file)])
    assert done.exit_code == 0, done.output
    assert lk.Repository.open(run).labels[:4].tolist() == [0, 0, 2, 0]


def test_a_suspect_neighbour_is_marked_and_can_be_corrected(visit, monitor, tmp_path):
    page = visit(monitor.report(3 * torch.eye(1, 4) + 0.001, tmp_path / "one.html"), "review")
    suspect = page.locator(".neighbour.suspect").first
    expect(suspect).to_contain_text("#-train0</script>")
    expect(suspect).to_contain_text("⚑")
    suspect.click()
    page.click("dialog .take")
    page.keyboard.press("Escape")
    expect(page.locator("#download")).to_have_text("Download 1 correction")


def test_no_view_is_wider_than_a_phone(visit, report):
    page = visit(report)
    page.set_viewport_size({"width": 360, "height": 740})
    for view in ("overview", "review", "audit"):
        page.click(f"nav a[href='#{view}']")
        expect(page.locator(f"#{view}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_without_previews_labels_or_budget_it_shows_ids(visit, build, test_data, tmp_path):
    monitor = build(tmp_path / "run", max_risk=None, previews=False)
    unlabelled = {key: test_data[key] for key in ("inputs", "text")}
    page = visit(monitor.report(unlabelled, tmp_path / "report.html"))
    expect(page.locator("#budget")).to_contain_text("No error budget")
    expect(page.locator("#overview-view")).to_contain_text("need labelled data")
    page.click(".card.review")
    expect(page.locator(".neighbour").first).to_contain_text("#-train")
    expect(page.locator(".sample")).to_have_count(0)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert "número".encode() not in file.read_bytes()


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (1000, 1000)])
def test_images_with_two_or_a_thousand_classes(visit, tmp_path, outputs, classes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 8), nn.ReLU(), nn.Linear(8, outputs))
    train, heldout, test = (
        (torch.rand(n, 3, 8, 8), torch.randint(classes, (n,))) for n in (60, 40, 9)
    )
    monitor = lk.Monitor.build(model, train, tmp_path / "run").fit(heldout, output_kind="logits")
    page = visit(monitor.report(test, tmp_path / "report.html"), "review")
    assert (
        page.locator(".neighbour img").first.evaluate("x => x.decode().then(() => x.naturalWidth)")
        == 8
    )
    page.click("nav a[href='#audit']")
    page.locator("#suspects select").first.focus()
    expect(page.locator("#suspects select").first.locator("option")).to_have_count(classes)


def test_a_notebook_display_runs_in_its_sandbox(visit, result, tmp_path):
    cell = tmp_path / "cell.html"
    cell.write_text(f"<meta charset=utf-8>{result[7]._repr_html_()}", encoding="utf-8")
    page = visit(cell)
    expect(page.locator("p")).to_contain_text("final neighbours")
    frame = page.frame_locator("iframe")
    expect(frame.locator(".summary .sample")).to_contain_text("test número 7 ")
    expect(frame.locator("h2")).to_contain_text(heading(7))
    frame.locator(".neighbour").first.press("Enter")
    expect(frame.locator("dialog")).to_contain_text("train número")
    frame.locator("dialog button").press("Enter")
    expect(frame.locator("dialog")).to_be_hidden()
