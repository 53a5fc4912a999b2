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
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from tests.web.browsing import look, strike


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
    expect(page.locator("#budget")).to_contain_text("at most 10% of the accepted answers")
    expect(page.locator(".cards")).not_to_contain_text("expected")
    expect(page.locator("#scope")).to_contain_text("every prediction with its evidence")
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
    page.keyboard.type("399 NUMERO\n" + "e")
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
    page.keyboard.press("e")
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
    page.keyboard.type("jajajaja" + "u")
    page.reload()
    cards.filter(has=page.locator("h3", has_text="#-train1<")).locator("h3").click()
    page.keyboard.type("c" + "tabby\n")
    page.click("#corrections")
    expect(page.locator(".pending-list li")).to_have_count(3)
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
    page.keyboard.press("e")
    suspect = page.locator(".grid .suspect").first
    expect(suspect).to_contain_text("#-train0</script>")
    expect(suspect).to_contain_text("⚑")
    suspect.click()
    expect(page.locator("dialog")).to_contain_text("It is not an answer for #0")
    page.click("dialog .take")
    page.keyboard.press("Escape")
    expect(suspect).to_contain_text('to become =cat, "tabby"')
    expect(page.locator("#decisions")).to_be_disabled()
    page.click("#corrections")
    expect(page.locator(".pending-list li")).to_contain_text("#-train0</script>")
    page.click(".pending-list button")
    expect(page.locator("#corrections .count")).to_have_text("0")


def test_no_view_is_wider_than_a_phone(visit, report):
    page = visit(report)
    page.set_viewport_size({"width": 360, "height": 740})
    for view in ("overview", "review", "audit"):
        page.click(f"nav a[href='#{view}']")
        expect(page.locator(f"#{view}-view")).to_be_visible()
        strike(page, "e")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#suspects .neighbour").first.click()
    assert page.locator("dialog").evaluate("x => x.scrollWidth <= x.clientWidth")


def test_without_previews_labels_or_budget_it_shows_ids(visit, build, test_data, tmp_path):
    monitor = build(tmp_path / "run", max_risk=None, previews=False)
    unlabelled = {key: test_data[key] for key in ("inputs", "text")}
    page = visit(monitor.report(unlabelled, tmp_path / "report.html"))
    expect(page.locator("#budget")).to_contain_text("No error budget")
    expect(page.locator("#overview-view")).to_contain_text("need labelled data")
    page.click(".card.review")
    expect(page.locator(".neighbour").first).to_contain_text("#-train")
    expect(page.locator(".sample:not(.missing)")).to_have_count(0)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert "número".encode() not in file.read_bytes()


@pytest.mark.filterwarnings("ignore:The model predicts the label of only")
@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (1000, 1000)])
def test_images_with_two_or_a_thousand_classes(visit, tmp_path, outputs, classes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 8), nn.ReLU(), nn.Linear(8, outputs))
    train, heldout, test = (
        (torch.rand(n, 3, 8, 8), torch.randint(classes, (n,))) for n in (60, 40, 9)
    )
    monitor = lk.Monitor.build(model, train, tmp_path / "run").fit(heldout, output_kind="logits")
    page = visit(monitor.report(test, tmp_path / "report.html"), "review")
    page.keyboard.press("e")
    assert (
        page.locator(".neighbour img").first.evaluate("x => x.decode().then(() => x.naturalWidth)")
        == 8
    )
    page.keyboard.press("z")
    assert page.locator("dialog img").bounding_box()["width"] > 500
    page.keyboard.press("Escape")
    strike(page, f"c{classes - 1}\n", "k")
    expect(page.locator(".answered .chip")).to_have_text(str(classes - 1))


def test_the_audit_keeps_its_place_and_its_keys_after_clicks(visit, report):
    page = visit(report, "audit")
    marks = page.locator(".corrector .pending")
    page.locator(".take").nth(1).dblclick()
    page.keyboard.type("ja")
    assert [bool(text) for text in marks.all_text_contents()[:4]] == [False, True, True, False]
    page.locator(".corrector").first.get_by_text("Another label").click()
    page.get_by_role("option", name="none of these").click()
    expect(marks.first).to_contain_text("none of these")
    strike(page, "u")
    expect(marks.first).to_be_empty()
    page.keyboard.press("a")
    suggested = page.locator(".suspect-row .summary .chip").nth(1).text_content()
    expect(marks.first).to_contain_text(suggested)


def test_two_tabs_keep_each_others_work(visit, report):
    first, second = visit(report, "audit"), visit(report, "audit")
    first.keyboard.type("ja")
    second.keyboard.type("jja")
    for page, keys in ((first, ""), (second, "jj")):
        page.click("nav a[href='#review']")
        expect(page.locator("#detail")).to_be_visible()
        strike(page, keys, "n")
    first.reload()
    for page in (first, second):
        expect(page.locator("header .count")).to_have_text(["2", "2"])


def test_search_finds_words_in_any_order_and_an_exact_id_first(visit, monitor, tmp_path):
    texts = ["my phone was stolen", "stolen: one Phone", "phone only"] * 50
    batch = {"inputs": torch.randn(150, 4, generator=torch.manual_seed(0)), "text": texts}
    page = visit(monitor.report(batch, tmp_path / "report.html"), "review")
    page.keyboard.type("/stolen phone\n")
    expect(page.locator("#count")).to_have_text("100 of 150")
    for typed, count in (("#12", 11), ("1", 69)):
        page.keyboard.type(f"/{typed}\n")
        expect(page.locator("#count")).to_have_text(f"{count} of 150")
        first = page.locator("#detail h2").evaluate("x => x.firstChild.textContent")
        assert first == f"Input #{typed.lstrip('#')}"
    page.keyboard.press("/")
    page.keyboard.press("Escape")
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator("#count")).to_have_text("150 of 150")


def test_the_place_outlasts_a_filter_a_reload_and_another_view(visit, report, result):
    page = visit(report, "review")
    page.select_option("#sort", "input")
    page.focus("#verdict")
    page.select_option("#verdict", "review")
    page.focus("#verdict")
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    page.click("nav a[href='#audit']")
    expect(page.locator("#audit-view")).to_be_visible()
    page.keyboard.type("j" * 6)
    look(page)
    scrolled = page.evaluate("scrollY")
    page.reload()
    assert page.evaluate("scrollY") == scrolled > 0
    expect(page.locator(".suspect-row").nth(5)).to_have_attribute("aria-current", "true")
    page.click("nav a[href='#review']")
    expect(page.locator("#verdict")).to_have_value("review")
    expect(page.locator("#detail h2")).to_contain_text(heading(np.flatnonzero(~result.accepted)[3]))


def test_a_double_click_or_a_held_key_answers_one_item(visit, report):
    page = visit(report, "review")
    page.locator(".choose").first.dblclick()
    for _ in range(4):
        look(page)
        page.keyboard.down("Enter")
    expect(page.locator("#decisions .count")).to_have_text("2")


def test_the_count_of_what_is_not_answered_goes_down(visit, report, result):
    page, count = visit(report, "review"), int((~result.accepted).sum())
    page.select_option("#verdict", "open")
    expect(page.locator("#count")).to_have_text(f"{count} of 400")
    strike(page, "n", "n", "\n", "cdog\n\n")
    expect(page.locator("#count")).to_have_text(f"{count - 4} of 400")
    strike(page, "u")
    expect(page.locator("#count")).to_have_text(f"{count - 3} of 400")


def test_downloaded_decisions_are_applied_by_the_command_line(visit, build, test_data, tmp_path):
    monitor = build(tmp_path / "run")
    result = monitor.assess(test_data, record=True, spot_check=0)
    page = visit(monitor.report(test_data, tmp_path / "report.html"), "review")
    # Confirm, second opinion, skip, none of these, a slip and its undoing, and a typed class.
    strike(page, "\n", "a", "s", "n", "2u", "cPAJA\n")
    page.reload()
    with page.expect_download() as download:
        page.click("#decisions")
    download.value.save_as(file := tmp_path / "decisions.csv")
    before = monitor.queue()
    done = CliRunner().invoke(main, ["review", str(tmp_path / "run"), str(file)])
    assert done.exit_code == 0, done.output
    rows = np.argsort(-result.error_probability, kind="stable")[[0, 1, 3, 4]]
    answered = before.drop(monitor.queue().index)
    items = Queue(Journal.of(monitor.repository)).items(answered.index)
    labels = [result.prediction[rows[0]], result.second_opinion[rows[1]], lk.UNKNOWN, 2]
    assert {x.id: x.label for x in items} == dict(zip(result.ids[rows], labels, strict=True))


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
