"""A reviewer's whole job in Chromium."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import layerknn as lk
from layerknn.cli import main
from layerknn.journal.journal import Journal
from layerknn.repository import Repository

expect.set_options(timeout=30_000)
UNLABELLED = """[...document.querySelectorAll("button, input, a, select, audio")]
  .filter((x) => x.checkVisibility())
  .filter((x) => !(x.innerText || x.ariaLabel || x.title || x.labels?.length))"""


def sign_in(context, address, name="Ada"):
    page = context.new_page()
    page.goto(address)
    if name:
        expect(page.locator("form input")).to_be_focused()
        page.keyboard.type(f"{name}\n")
    return page


def on_screen(page, queue):
    """The item that the page shows."""
    heading = page.locator(".heading h2").text_content()
    return next(x for x in queue.items(range(300), evidence=False) if heading == f"Input #{x.id}")


def press(page, queue, keys):
    """Acts on the item on the screen, and returns it."""
    item = on_screen(page, queue)
    page.keyboard.type(keys)
    return item


def saved(page):
    expect(page.locator("#last")).to_contain_text("✓ Saved")


@pytest.fixture
def launch(run):
    """Starts `layerknn review` as a user does. Returns the process and the address it prints."""
    with ExitStack() as stack:

        def launch(port=0, browser=False):
            command = [sys.executable, "-c", "from layerknn.cli import main; main()", "review", run]
            options = ["--port", str(port), *([] if browser else ["--no-browser"])]
            process = subprocess.Popen(command + options, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process, next(x for x in process.stdout if x.startswith("http://")).strip()

        yield launch


def test_a_reviewers_whole_job(context, launch, queue, answers, reopened):
    process, address = launch()
    page, expected = sign_in(context, address), {}

    item = press(page, queue, "\n")
    expected[item.number] = item.prediction
    item = press(page, queue, "a")
    expected[item.number] = item.second_opinion
    expected[press(page, queue, "n").number] = lk.UNKNOWN
    skipped = press(page, queue, "s")
    slip = press(page, queue, "2" + "u")
    assert press(page, queue, "cpaja\n").number == slip.number
    expected[slip.number] = 2
    saved(page)
    assert answers() == expected

    # A reload keeps the place, the name and what can be undone.
    here = on_screen(page, queue)
    page.reload()
    assert press(page, queue, "u").number == here.number
    assert press(page, queue, "cdog\n").number == slip.number
    expected[slip.number] = 1

    second = sign_in(context, address, name=None)
    for _ in range(4):
        for tab, keys, label in ((page, "ctabby\n", 0), (second, "n", lk.UNKNOWN)):
            number = press(tab, queue, keys).number
            assert number not in (*expected, skipped.number)
            expected[number] = label
    saved(page), saved(second)
    second.close()
    assert answers() == expected

    process.kill()
    process.wait()
    item = press(page, queue, "\n")
    expect(page.locator("#alerts")).to_contain_text("Not yet saved: 1 action")
    expect(page.locator("#last")).to_contain_text("Not saved yet")
    assert answers() == expected
    expected[item.number] = item.prediction
    _, restarted = launch(port=address.split(":")[2].split("/")[0])
    expect(page.locator("#alerts")).to_contain_text("has an old one")
    sign_in(context, restarted, name=None)
    saved(page)
    expect(page.locator("#alerts")).to_be_empty()
    assert answers() == expected

    spots = set(queue.journal.spot_checks()["number"].tolist())
    assert len(reopened().learn().repository) == 300 + len(expected.keys() - spots)
    page.keyboard.press("e")
    expect(page.locator(".sentence")).to_contain_text("Looks like")
    expected[press(page, queue, "n").number] = lk.UNKNOWN
    saved(page)
    assert answers() == expected


def test_the_token_is_in_no_argument_and_no_later_request(
    context, launch, queue, tmp_path, monkeypatch
):
    program, noted = tmp_path / "browser", tmp_path / "arguments"
    os.mkfifo(noted)
    program.write_text(f'#!/bin/sh\necho "$@" > {noted}\n')
    program.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(program))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LAYERKNN_REVIEW_TOKEN", token := "x" * 20)
    process, address = launch(browser=True)
    opened, sent = noted.read_text().strip(), []
    file = next(tmp_path.glob("layerknn-*/*"))
    assert opened == file.as_uri() and not file.stat().st_mode & 0o077

    context.on("request", lambda request: sent.append(request))
    page = sign_in(context, opened)
    press(page, queue, "n")
    saved(page)
    assert page.url == address.partition("?")[0] and page.evaluate("document.cookie") == ""
    assert [x.url for x in sent if token in f"{x.url} {x.headers}"] == [address]
    assert [x.url for x in sent if x.header_value("referer")] == []

    # With a fixed token, the tab needs no help after a restart.
    process.kill()
    process.wait()
    press(page, queue, "n")
    launch(port=address.split(":")[2].split("/")[0])
    saved(page)
    page.reload()
    expect(page.locator("#counts")).to_contain_text("2 answered by you")


def test_two_apps_on_one_host_keep_their_reviewers(context, server, launch, queue):
    page = sign_in(context, server.address)
    on_screen(sign_in(context, launch()[1]), queue)
    page.reload()
    press(page, queue, "n")
    saved(page)

    page.evaluate("localStorage.clear()")
    page.reload()
    expect(page.locator("body")).to_contain_text("Open the whole address")


def test_an_answer_whose_acknowledgement_is_lost_counts_once(context, server, queue, answers):
    page = sign_in(context, server.address)
    page.route("**/api/act", lambda route: (route.fetch(), route.abort()), times=1)
    item = press(page, queue, "n")
    expect(page.locator("#alerts")).to_contain_text("does not answer")
    saved(page)
    assert (answers(), queue.counts("Ada").answered_by_me) == ({item.number: lk.UNKNOWN}, 1)


def test_unsent_answers_outlast_the_tab_and_can_be_downloaded(
    context, server, queue, answers, run, tmp_path
):
    page = sign_in(context, server.address)
    page.route("**/api/act", lambda route: route.abort())
    item = press(page, queue, "cpaja\n")
    press(page, queue, "nu")
    with page.expect_download() as download:
        page.get_by_text("Download them").click()
    download.value.save_as(file := tmp_path / "decisions.csv")
    page.close()
    assert f'"{item.number}","pájaro",' in file.read_text("utf-8-sig")
    assert answers() == {}
    copy = shutil.copytree(run, tmp_path / "copy")
    assert "Stored 1 answer" in CliRunner().invoke(main, ["review", str(copy), str(file)]).output
    with Journal.of(Repository.open(copy)).database.writing() as connection:
        connection.execute("UPDATE settings SET value = 'other' WHERE name = 'identity'")
    assert "another journal" in CliRunner().invoke(main, ["review", str(copy), str(file)]).output
    on_screen(sign_in(context, server.address, name=None), queue)
    assert answers() == {item.number: 2}


def test_an_answer_that_comes_too_late_says_so(context, server, queue, answers):
    page = sign_in(context, server.address)
    item = on_screen(page, queue)
    queue.decide([item.number], 2, "Bo", "key")
    page.keyboard.press("n")
    expect(page.locator("#alerts")).to_contain_text("Bo had answered meanwhile")
    assert queue.counts("Ada").answered_by_me == 1


def test_groups_are_answered_together_and_undone_together(context, server, queue, answers, markup):
    page = sign_in(context, server.address)
    item = press(page, queue, "g")
    expect(page.locator(".member input").first).to_be_focused()
    page.keyboard.type("n")
    expect(page.locator("dialog")).to_contain_text("Nothing is ticked")
    page.keyboard.type(" jj n")
    saved(page)
    assert len(answers()) == 2
    assert press(page, queue, "u").number == item.number

    page.click("nav a[href='#groups']")
    button = page.locator(".group-action button").first
    count = int(button.text_content().split()[1])
    button.click()
    expect(page.locator(".member").first).to_contain_text(markup)
    assert page.locator(".member").count() == count
    page.keyboard.type("a" + "n")
    expect(page.locator(".last-step")).to_have_text(f"{count} items: none of these✓ Saved")
    expect(page.locator(".group-action").first).to_contain_text("None is left")
    assert list(answers().values()) == [lk.UNKNOWN] * count
    assert all("strange" in x.id for x in queue.items(answers()))


def test_the_end_of_the_queue_offers_what_was_skipped(context, server, queue):
    for number in queue.take("other", "Bo", 300)[1:]:
        queue.decide([number], 0, "Bo", str(number))
    queue.release("other")
    page = sign_in(context, server.address)
    item = press(page, queue, "s")
    page.get_by_text("Go through your 1 skipped item").click()
    assert press(page, queue, "\n").number == item.number
    expect(page.locator("#detail h2")).to_have_text("The queue is clear")
    expect(page.locator("#counts")).to_contain_text("0 open")


def test_corrections_are_applied_after_saying_what_they_void(context, server, run):
    page = sign_in(context, f"{server.address}#audit", name=None)
    expect(page.locator("#audit-scope")).to_contain_text("Each of the 300 training rows")
    page.locator(".suspect-row h3", has_text="#-train1<").click()
    page.keyboard.press("a")
    page.click("#corrections")
    page.get_by_text("Apply to the repository").click()
    expect(page.locator(".voided")).to_have_text("at most 10% of the accepted answers are wrong")
    assert lk.Repository.open(run).labels[:3].tolist() == [1, 2, 0]
    page.get_by_text("Change 1 label").click()
    expect(page.locator("#alerts")).to_contain_text("Changed 1 training label")
    assert lk.Repository.open(run).labels[:3].tolist() == [1, 1, 0]
    expect(page.locator("#corrections")).to_be_hidden()
    page.click("nav a[href='#status']")
    expect(page.locator("#status-view h2")).to_contain_text("the training rows have changed")


def test_every_view_keeps_markup_as_text_labels_its_controls_and_fits_a_phone(
    context, server, markup
):
    page = sign_in(context, server.address, name="<b>Ada</b>")
    page.set_viewport_size({"width": 390, "height": 740})
    for view in ("review", "groups", "status", "audit"):
        page.click(f"nav a[href='#{view}']")
        expect(page.locator(f"#{view}-view .neighbour").first).to_contain_text(markup)
        expect(page.locator(f"#{view}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate(UNLABELLED) == []
    expect(page.locator("#classes")).to_contain_text(f"dog {markup}")
    expect(page.locator("#name")).to_have_text("<b>Ada</b>")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_the_status_file_is_the_apps_page(context, server, run, reopened, tmp_path):
    CliRunner().invoke(main, ["status", str(run), "--out", str(file := tmp_path / "status.html")])
    status, texts = reopened().status(), []
    assert status.drift
    for address in (f"{server.address}#status", file.as_uri()):
        page = sign_in(context, address, name=None)
        expect(page.locator("#drift strong")).to_have_text("⚠ Yes")
        expect(page.locator("#load strong")).to_have_text(f"{status.review_share:.1%} of inputs")
        expect(page.locator("#advice li")).to_have_text(list(status.advice))
        expect(page.locator("#budget-result")).to_contain_text("budget of 10%")
        expect(page.locator("#budget-result")).to_contain_text("This is the budget in force.")
        page.locator("#budget-choice").press("ArrowRight")
        expect(page.locator("#budget-result code")).to_contain_text("--max-risk 0.125")
        texts.append(page.locator("#status-view section").all_text_contents())
    assert texts[0] == texts[1]
