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
from layerknn.journal.answers import disputes
from layerknn.journal.journal import Journal
from layerknn.repository import Repository
from tests.web.app.conftest import UNLABELLED, on_screen, press, saved, sign_in
from tests.web.browsing import leave, look, strike, withheld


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
    for _ in range(2):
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

    # The training rows, the held-out samples and the answers.
    assert len(reopened().learn().repository) == 300 + 600 + len(expected)
    strike(page, "e")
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
    expect(page.locator("body")).to_contain_text("Open your personal link")


def test_an_answer_whose_acknowledgement_is_lost_counts_once(context, server, queue, answers):
    page = sign_in(context, server.address)
    page.route("**/api/act", lambda route: (route.fetch(), route.abort()))
    item = press(page, queue, "n")
    expect(page.locator("#alerts")).to_contain_text("does not answer")
    page.route("**/api/act", lambda route: route.continue_())
    saved(page)
    assert (answers(), queue.counts("Ada").answered_by_me) == ({item.number: lk.UNKNOWN}, 1)


def test_unsent_steps_outlast_the_tab_and_their_file_keeps_undos_and_names(
    context, server, queue, answers, run, tmp_path
):
    page = sign_in(context, server.address)
    withdrawn = press(page, queue, "n")
    saved(page)
    page.route("**/api/act", lambda route: route.abort())
    press(page, queue, "u")
    assert press(page, queue, "s").number == withdrawn.number
    item = press(page, queue, "cpaja\n")
    with page.expect_download() as download:
        page.get_by_text("Download them").click()
    download.value.save_as(file := tmp_path / "unsent.json")
    page.close()
    assert answers() == {withdrawn.number: lk.UNKNOWN}

    copy = shutil.copytree(run, tmp_path / "copy")
    for _ in range(2):
        assert "has 3 steps" in CliRunner().invoke(main, ["review", str(copy), str(file)]).output
    reviews = lk.Run.open(copy).reviews()
    assert reviews[["label", "reviewer"]].to_dict("index") == {
        item.number: {"label": 2, "reviewer": "Ada"}
    }
    with Journal.of(Repository.open(copy)).database.writing() as connection:
        connection.execute("UPDATE settings SET value = 'other' WHERE name = 'identity'")
    assert "another journal" in CliRunner().invoke(main, ["review", str(copy), str(file)]).output
    on_screen(sign_in(context, server.address, name=None), queue)
    assert answers() == {item.number: 2}


def test_answers_given_during_a_restart_that_outlasts_the_leases_count(contexts, server, queue):
    ada = sign_in(contexts(), server.link("Ada"), name=None)
    on_screen(ada, queue)
    server.stop()
    ada.route("**/api/**", lambda route: route.abort())
    held = [press(ada, queue, keys).number for keys in ("n", "n", "cdog\n")]
    with queue.journal.database.writing() as connection:
        connection.execute("UPDATE leases SET until = until - 3600")
    server.start()

    bo = sign_in(contexts(), server.link("Bo"), name=None)
    assert [press(bo, queue, keys).number for keys in ("n", "cpaja\n")] == held[:2]
    assert on_screen(bo, queue).number == held[2]
    saved(bo)
    ada.unroute("**/api/**")
    saved(ada)
    expect(ada.locator("#alerts")).to_contain_text("Bo had answered that item meanwhile")
    # The item that Ada has now answered stays on Bo's screen, and his answer is kept too.
    assert press(bo, queue, "cdog\n").number == held[2]
    saved(bo)
    assert [queue.counts(name).answered_by_me for name in ("Ada", "Bo")] == [3, 3]
    assert [x.number for x in disputes(queue.journal, 9)] == [held[1]]


def test_typing_on_a_slow_link_never_runs_as_keys(context, server, queue, answers):
    page = sign_in(context, server.address)
    on_screen(page, queue)
    with withheld(page, "next"):
        expected = {press(page, queue, "cdog\n").number: 1}
        expected |= {press(page, queue, "n").number: lk.UNKNOWN for _ in range(2)}
        expect(page.locator("#detail h2")).to_have_text("Fetching the next item…")
        # The search is asked for before the item is there, which arrives in the middle of the word.
        strike(page, "cun")
    item = on_screen(page, queue)
    strike(page, "able\n")
    page.keyboard.press("Escape")
    # A word is typed where no search is open.
    strike(page, "bananas\n")
    expect(page.locator(".ignored")).to_be_visible()

    # The search stays open on its item, although a colleague answers that and the page hears of it.
    strike(page, "c")
    expect(page.locator(".ignored")).to_have_count(0)
    queue.decide([item.number], 0, "Bo", "key")
    with page.expect_response("**/api/next"):
        leave(page, 3600)
        page.keyboard.type("u")
    strike(page, "nable\n")
    expect(page.locator(".picker input")).to_have_value("unable")
    assert on_screen(page, queue).number == item.number
    saved(page)
    assert answers() == expected | {item.number: 0}


def test_a_second_enter_confirms_nothing_unseen(context, server, queue, answers):
    page = sign_in(context, server.address, name="Ada\n")
    on_screen(page, queue)
    page.keyboard.press("Enter")
    expected = {press(page, queue, "cdog\n\n").number: 1}
    item = press(page, queue, "\n\n")
    saved(page)
    assert answers() == expected | {item.number: item.prediction}


def test_a_closed_search_takes_no_key_before_the_next_frame(context, server, queue, answers):
    twice = """() => {
        const key = { key: "Enter", bubbles: true, cancelable: true };
        const enter = () => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", key));
        enter(), enter();
    }"""
    page = sign_in(context, server.address)
    item = press(page, queue, "cdog")
    page.evaluate(twice)
    saved(page)
    assert answers() == {item.number: 1}
    strike(page, "cdog")
    # This is what Escape does.
    assert not page.locator("dialog").evaluate("x => (x.requestClose(), x.isConnected)")


def test_offline_on_a_phone_every_class_can_be_reached(contexts, server, queue):
    page = sign_in(contexts(390), server.address)
    page.route("**/api/act", lambda route: route.abort())
    press(page, queue, "n")
    expect(page.locator("#alerts")).to_contain_text("Not yet saved")
    hidden = """() => {
        scrollTo(0, 1e6);
        const top = document.querySelector("#alerts").getBoundingClientRect().top;
        const buttons = [...document.querySelectorAll(".choose, .examples .neighbour")];
        return buttons.filter((x) => x.getBoundingClientRect().bottom > top).length;
    }"""
    expect(page.locator(".choose").first).to_be_visible()
    # The page makes room for the alert with its next frame.
    look(page)
    assert page.evaluate(hidden) == 0


def test_a_step_that_the_server_refuses_stays_in_the_browser(context, server, queue, answers):
    page = sign_in(context, server.address)
    page.route("**/api/act", lambda route: route.fulfill(status=400, body="No."), times=1)
    item = press(page, queue, "n")
    expect(page.locator("#alerts")).to_contain_text("refused 1 action")
    page.reload()
    page.get_by_text("Try again").click()
    saved(page)
    assert answers() == {item.number: lk.UNKNOWN}


def test_similar_items_are_answered_together_with_the_keys_of_the_queue(
    context, server, queue, answers
):
    page = sign_in(context, server.address)
    item = press(page, queue, "g")
    expect(page.locator(".member input").first).to_be_focused()
    strike(page, "n")
    expect(page.locator("dialog")).to_contain_text("Nothing is ticked")
    strike(page, " jj tt")
    page.mouse.click(2, 2)
    expect(page.locator(".member :checked")).to_have_count(2)
    strike(page, "\n")
    saved(page)
    assert list(answers().values()) == [item.prediction] * 2
    assert press(page, queue, "ug").number == item.number
    expect(page.locator(".member input").first).to_be_focused()
    strike(page, " a")
    saved(page)
    assert list(answers().values()) == [item.second_opinion]


def test_a_group_is_to_do_until_it_is_answered_and_has_an_undo_button(
    contexts, server, queue, answers, markup
):
    page = sign_in(contexts(), f"{server.link('Ada')}#groups", name=None)
    button = page.locator(".group-action button").first
    count = int(button.text_content().split()[1])
    button.click()
    expect(page.locator(".member").first).to_contain_text(markup)
    # A group that is closed unanswered goes back to the team.
    with page.expect_request("**/api/gather"):
        page.keyboard.press("Escape")
    look(page)
    button.click()
    expect(page.locator(".member").first).to_be_visible()
    page.reload()
    expect(button).to_have_text(f"Answer {count} together")
    colleague = sign_in(contexts(), f"{server.link('Bo')}#groups", name=None)
    expect(colleague.locator(".group-action").first).to_contain_text(f"{count} still to do")
    colleague.close()

    button.click()
    page.locator("dialog").get_by_text("Tick all").click()
    page.locator("dialog").get_by_text("None of these").click()
    last = page.locator("#groups-view .last-step")
    expect(last).to_contain_text(f"{count} items: none of these✓ Saved")
    expect(page.locator(".group-action").first).to_contain_text("None is left")
    assert list(answers().values()) == [lk.UNKNOWN] * count
    assert all("strange" in x.id for x in queue.items(answers()))
    last.get_by_role("button", name="Undo").click()
    expect(button).to_have_text(f"Answer {count} together")
    assert answers() == {}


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
    strike(page, "a")
    page.click("#corrections")
    page.get_by_text("Apply to the repository").click()
    expect(page.locator(".voided")).to_have_text("at most 10% of the accepted answers are wrong")
    assert lk.Repository.open(run).labels[:3].tolist() == [1, 2, 0]
    page.route("**/api/relabel", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_text("Change 1 label").click()
    expect(page.locator(".confirm")).to_contain_text("does not answer")
    page.get_by_text("Change 1 label").click()
    expect(page.locator("#alerts")).to_contain_text("Changed 1 training label")
    assert lk.Repository.open(run).labels[:3].tolist() == [1, 1, 0]
    expect(page.locator("#corrections")).to_be_hidden()
    page.click("nav a[href='#status']")
    expect(page.locator("#status-view h2")).to_contain_text("Nothing is accepted")
    expect(page.locator("#load")).to_contain_text("The stored rows have changed")
    expect(page.locator("#step button")).to_have_text("Learn now")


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
        load = f"About {1 - status.now.accepted_share:.0%} of inputs"
        expect(page.locator("#load strong")).to_have_text(load)
        expect(page.locator("#headline h2")).to_have_text(status.headline)
        expect(page.locator("#headline.alert")).to_have_css("align-items", "normal")
        expect(page.locator("#advice li")).to_have_text(list(status.advice[1:]))
        in_app = address.startswith("http")
        expect(page.locator("#step button")).to_be_visible(visible=in_app)
        expect(page.locator("#step code")).to_be_visible(visible=not in_app)
        expect(page.locator("#budget-result")).to_contain_text("budget of 10%")
        expect(page.locator("#budget-result")).to_contain_text("This is the budget in force.")
        page.locator("#budget-choice").press("ArrowRight")
        expect(page.locator("#budget-result code")).to_contain_text("--max-risk 0.125")
        texts.append(page.locator("#status-view section + *").all_text_contents())
    assert texts[0] == texts[1]
