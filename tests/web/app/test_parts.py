"""Tags and entities in the app, the report and the notebook."""

import json
import shutil

import pandas as pd
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import layerknn as lk
from layerknn.cli import main
from layerknn.core.parts import tagged
from layerknn.core.tasks import task_of
from layerknn.detector.examples import examples_of
from tests import toy_tasks as toys
from tests.web.app.conftest import UNLABELLED, saved, sign_in
from tests.web.browsing import look, strike

FAMILY, ZOE, TOWER, DAVID = "👩\u200d👩\u200d👧", "Zoe\u0308  Mu\u0308ll", "𠮷野タワー", "דוד כהן"
ODD = f"{FAMILY} <b>met</b> {ZOE},\r\nin {TOWER} {DAVID} near Paris"
WHERE = """(letters) => {
  const pieces = [...document.querySelectorAll(".passage span")];
  const node = pieces.find((x) => x.textContent.includes(letters)).firstChild;
  const range = new Range();
  range.setStart(node, node.data.indexOf(letters));
  range.setEnd(node, range.startOffset + letters.length);
  return range.getBoundingClientRect().toJSON();
}"""
TICKET = "<b>refund</b> invoice charge fee"


def span(words, kind, text=ODD):
    return text.index(words), text.index(words) + len(words), kind


def tags(path):
    texts, labels = toys.tickets(300)
    model = toys.tag_model(texts, labels)
    texts[0], labels[0] = "invoice charge refund payment fee", ["login"]
    monitor = lk.Monitor.build(
        model, (texts, labels), path, class_names=list(toys.TAGS), encoder=toys.bag
    )
    return monitor.fit(toys.tickets(300, 1), max_risk=0.3), TICKET


def entities(path):
    texts, labels = toys.sentences(200)
    texts[0], labels[0] = "we met in Paris then", [(10, 15, "PER")]
    monitor = lk.Monitor.build(toys.find_names, (texts, labels), path, encoder=toys.bag)
    return monitor.fit(toys.sentences(200, 1), max_risk=0.3), ODD


@pytest.fixture(scope="module")
def made(request, tmp_path_factory):
    """A monitor whose queue has three inputs that begin alike, and those inputs."""
    monitor, text = request.param(tmp_path_factory.mktemp("parts"))
    inputs = [f"{text} and {word}" for word in ("then", "please", "we")]
    monitor.assess(inputs, record=True, spot_check=1)
    return monitor, inputs


of_tags, of_entities, of_both = (
    pytest.mark.parametrize("made", kinds, indirect=True)
    for kinds in ([tags], [entities], [tags, entities])
)


@pytest.fixture
def run(made, tmp_path):
    return shutil.copytree(made[0].repository.path, tmp_path / "run")


def exported(run):
    """The labels in the file that `layerknn journal --out` writes, in the order of the answers."""
    result = CliRunner().invoke(main, ["journal", str(run), "--out", str(file := run / "out.csv")])
    assert result.exit_code == 0, result.output
    opened = lk.Run.open(run)
    order, task = opened.reviews().sort_values("answered").index, task_of(opened._state.classes)
    rows = pd.read_csv(file, index_col="record").loc[order]
    return [task.to_json(task.one(x.label, x.text)) for x in rows.itertuples()]


def hit(page, *keys):
    look(page)
    for key in keys:
        page.keyboard.press(key)


def point_at(page, letters, part):
    """Moves the mouse to so much of the way through these letters of the text."""
    box = page.evaluate(WHERE, letters)
    page.mouse.move(box["x"] + part * box["width"], box["y"] + box["height"] / 2)


def drag(page, first, last=None):
    """Without a `last`, it clicks near the end of the `first`."""
    point_at(page, first, 0.2 if last else 0.9)
    page.mouse.down()
    if last:
        point_at(page, last, 0.8)
    page.mouse.up()


def button(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def as_lists(*spans):
    return sorted(map(list, spans))


@of_tags
def test_tags_are_answered_by_keys_and_by_mouse(context, server, run):
    page = sign_in(context, server.address)
    draft = page.locator(".draft .chip")
    expect(draft).to_have_text(["billing"])
    expect(page.locator(".doubt-row")).to_have_count(3)
    for row in page.locator(".doubt-row").all():
        name = row.locator(".switch b").text_content()
        having, lacking = (
            x.locator(".chips").all_text_contents() for x in row.locator(".side").all()
        )
        assert having and all(name in x for x in having) and not any(name in x for x in lacking)
    digit = page.locator(".switch", has_text="urgent").locator("kbd").text_content()
    strike(page, digit, "cshipp\n", "cbill\n")
    expect(draft).to_have_text(["shipping", "urgent"])
    strike(page, "u")
    page.reload()
    expect(draft).to_have_text(["billing", "shipping", "urgent"])
    strike(page, "\n", "n\n", "u")
    expect(draft).to_have_text(["no tag"])
    strike(page, "\n")
    page.locator(".switch", has_text="login").click()
    button(page, "Confirm")
    saved(page)
    assert exported(run) == [["billing", "shipping", "urgent"], [], ["billing", "login"]]

    page.click("nav a[href='#history']")
    page.select_option("#history-class", label="login")
    expect(page.locator(".case .chip")).to_have_text(["billing", "login"])
    page.locator(".case").get_by_text("Change").click()
    page.locator("dialog .switch", has_text="billing").click()
    strike(page, "\n")
    saved(page)
    assert exported(run)[2] == ["login"]


@of_entities
def test_entities_are_answered_by_keys_and_by_mouse(context, server, run):
    page = sign_in(context, server.address)
    expect(page.locator(".passage mark")).to_have_text(["Paris"])
    assert page.locator(".passage").text_content().startswith(ODD)
    expect(page.locator(".doubt-row")).to_have_count(3)
    strike(page, "fzoe\n", "2")
    hit(page, "Shift+ArrowRight")
    strike(page, "fタワ\n", "1,,")
    hit(page, "Shift+ArrowRight", "ArrowRight", "Shift+ArrowRight", "2", "n", "2")
    strike(page, "bbb")
    hit(page, "l", "Shift+ArrowLeft", "Shift+ArrowLeft", "l", *["ArrowLeft"] * 12, "1", "Enter")
    by_keys = as_lists(
        *(span(FAMILY, "LOC"), span(ZOE[:-2], "PER"), span(TOWER, "LOC")),
        *(span(DAVID, "PER"), span("Paris", "PER")),
    )

    drag(page, "𠮷", "タ")
    button(page, "PER")
    button(page, "LOC")
    drag(page, "𠮷", "ー")
    drag(page, "ll")
    button(page, "PER")
    button(page, "Lengthen it at its start")
    drag(page, "Paris")
    button(page, "No entity")
    button(page, "Confirm")
    strike(page, "\n")
    saved(page)
    by_mouse = as_lists(span(ZOE, "PER"), span(TOWER, "LOC"))
    assert exported(run) == [by_keys, by_mouse, as_lists(span("Paris", "LOC"))]


@of_entities
def test_a_lead_settles_a_dispute_about_entities(context, server, run):
    first, second = span("Paris", 0), span(ZOE, 1)
    for name, label in (("Ada", [first]), ("Bo", [first, second])):
        server.post("act", name, name, kind="answer", key=name, records=[1], label=label)
    page = sign_in(context, f"{server.link('Cy', lead=True)}#disputes", name=None)
    expect(page.locator(".ways .choose")).to_contain_text(["Paris LOC", "PER"])
    strike(page, "2")
    expect(page.locator(".case")).to_contain_text("✓ Settled")
    assert exported(run) == [as_lists(span(ZOE, "PER"), span("Paris", "LOC"))]


@of_tags
def test_enter_alone_answers_no_input_that_could_not_be_judged(context, made, tmp_path):
    page = context.new_page()
    page.goto(f"{made[0].report([None, TICKET], tmp_path / 'report.html').as_uri()}#review")
    strike(page, "\n")
    expect(page.locator(".ignored")).to_be_visible()
    strike(page, "2\n")
    expect(page.locator("#queue .decided")).to_have_text(["✓ Answered: login", ""])


@of_both
def test_the_server_checks_answers_and_sends_no_probability(server, made):
    def refusal(label, records=(1,)):
        reply = server.post("act", kind="answer", key="key", records=records, label=label)
        assert reply.status_code == 400
        return reply.text

    assert all("task" in refusal(label) for label in (0, lk.UNKNOWN))
    assert "one class for each input" in refusal([], [1, 2])
    assert "one class for each input" in server.post("gather", like=1).text
    assert "does not have the class" in refusal([[0, 0, 9]])
    beyond = [[0, len(made[1][0]) + 1, 0]]
    for label in (beyond, [[3, 2, 0]], [[-1, 2, 0]], [[0, 5, 0], [4, 6, 1]], [[0, 1]], "billing"):
        refusal(label)
    assert server.run.reviews().empty
    items = server.post("next", count=3, have=[]).json()["items"]
    assert [[set(x) for x in item["doubts"]] for item in items] == [
        [{"part", "far", "for", "against"}] * 3
    ] * 3


@of_both
def test_every_view_fits_a_phone_and_the_audit_corrects_a_row(contexts, server, run):
    page = sign_in(contexts(390), server.address)
    shown = {"review": ".neighbour", "classes": ".row", "status": "#classes", "audit": ".neighbour"}
    for view, selector in shown.items():
        page.click(f"nav a[href='#{view}']")
        expect(page.locator(f"#{view}-view {selector}").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate(UNLABELLED) == []
        assert not page.locator(".one-class:visible, .subject b, .passage b").count()
    page.locator(".suspect-row h3").filter(has_text=" #0").first.click()
    is_tagged = server.run.repository.class_names[0] == "billing"
    strike(page, *(["ac", "\n"] if is_tagged else ["acloc\n"]))
    page.click("#corrections")
    page.get_by_text("Apply to the repository").click()
    page.get_by_text("Change 1 label").click()
    expect(page.locator("#alerts")).to_contain_text("Changed 1 training label")
    first = examples_of(lk.Repository.open(run)).labels[0]
    assert first == (tagged([0]) if is_tagged else {(10, 15, 0)})


@of_both
def test_a_reports_answers_reach_the_journal(context, made, run, tmp_path):
    monitor, inputs = made
    is_tagged = monitor.repository.class_names[0] == "billing"
    page = context.new_page()
    page.goto(f"{monitor.report(inputs, tmp_path / 'report.html').as_uri()}#review")
    expect(page.locator(".doubt-row .reason").first).to_contain_text("% likely")
    strike(page, *(["curg\n"] if is_tagged else ["fzoe mull\n", "2"]), "\n")
    with page.expect_download() as download:
        page.click("#decisions")
    download.value.save_as(file := tmp_path / "decisions.csv")
    expected = (
        ["billing", "urgent"] if is_tagged else as_lists(span(ZOE, "PER"), span("Paris", "LOC"))
    )
    assert list(map(json.loads, pd.read_csv(file)["label"])) == [expected]
    assert CliRunner().invoke(main, ["review", str(run), str(file)]).exit_code == 0
    assert exported(run) == [expected]

    labelled = (toys.tickets if is_tagged else toys.sentences)(60, 2)
    page.goto(monitor.report(labelled, tmp_path / "labelled.html").as_uri())
    expect(page.locator("#signal .total")).to_have_count(2)
    page.locator("[data-class]").first.click()
    expect(page.locator(".figures")).to_contain_text("True label")

    page.set_content(monitor.assess(inputs)[0]._repr_html_())
    expect(page.frame_locator("iframe").locator(".doubt-row .switch").first).to_be_disabled()
    page.goto(
        f"{monitor.report(inputs, file := tmp_path / 'ids.html', previews=False).as_uri()}#review"
    )
    expect(page.locator("#detail")).to_contain_text("has no copy")
    assert "and please" not in file.read_text("utf-8")
    with pytest.raises(lk.Error, match="one class for each input"):
        lk.plot_trace(monitor.assess(inputs)[0])
