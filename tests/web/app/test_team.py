"""The history, disputes, classes and links in Chromium, by keys alone, on a laptop and a phone."""

import pytest
from playwright.sync_api import expect

import layerknn as lk
from layerknn.journal import answers as given
from layerknn.web import status_page
from tests.web.app.conftest import UNLABELLED, on_screen, press, saved, sign_in
from tests.web.browsing import leave, look, strike, withheld

WIDTHS = 1280, 390


def fits(page):
    """Nothing sticks out sideways, every control has a name, and users' markup has stayed text.

    That holds at both widths. The page stays at the other one, so that keys are tried at both.
    """
    for width in sorted(WIDTHS, key=lambda x: x != page.viewport_size["width"]):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate(
            "[document.documentElement, ...document.querySelectorAll('dialog')]"
            ".every((x) => x.scrollWidth <= x.clientWidth)"
        )
        assert page.evaluate(UNLABELLED) == []
    assert page.locator("img").count() == 0


def dialog(page, text):
    expect(page.locator("dialog").last).to_contain_text(text)
    fits(page)


def tab_to(page, text):
    """Presses Tab until a control with this text has the focus, and then Enter."""
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("(x) => document.activeElement.innerText.includes(x)", text):
            return strike(page, "\n")
    raise AssertionError(f"Tab does not reach {text}.")


def test_an_answer_from_a_long_while_ago_is_found_and_changed(contexts, server, queue, answers):
    numbers = queue.take("other", "Ada", 35)
    for number in numbers:
        queue.decide([number], 0, "Ada", str(number))
    expected, wanted = answers(), queue.items(numbers[:1])[0]
    page = sign_in(contexts(), server.link("Ada"), name=None)
    rows = page.locator("#history-list .case")
    strike(page, "]")
    expect(page.locator("#groups-view")).to_be_visible()
    strike(page, "]")
    expect(rows).to_have_count(30)
    strike(page, "m")
    expect(rows).to_have_count(35)
    fits(page)

    strike(page, f"/NUMERO {wanted.id}")
    expect(rows).to_have_count(1)
    strike(page, "\n", "\n")
    dialog(page, "The most similar training rows")
    strike(page, "cpaja\n")
    expect(rows.locator(".chip")).to_have_text("pájaro")
    assert answers() == expected | {wanted.number: 2}
    strike(page, "u")
    expect(rows.locator(".chip")).to_contain_text("tabby")

    strike(page, "/")
    page.keyboard.press("Backspace")
    expect(rows).to_have_count(30)
    strike(page, "\n", " j cnone\n")
    saved(page)
    assert answers() == expected | dict.fromkeys(numbers[-2:], lk.UNKNOWN)
    strike(page, "/")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(rows).to_have_count(2)
    page.fill("#history-until", "2020-01-01")
    expect(page.locator("#history-list")).to_contain_text("No answer matches")


def test_a_lead_settles_disputes(contexts, server, queue, answers):
    numbers = queue.take("other", "Ada", 3)
    for name, label in (("Ada", 0), ("<b>Bo</b>", 1)):
        for number in numbers:
            queue.decide([number], label, name, f"{name} {number}")
    page = sign_in(contexts(), f"{server.link('Cy', lead=True)}#disputes", name=None)
    expect(page.locator("#dispute-count")).to_have_text("3")
    expect(page.locator(".case").first).to_contain_text("<b>Bo</b>")
    fits(page)
    strike(page, "22", "\n")
    dialog(page, "The most similar training rows")
    strike(page, "1", "n")
    expect(page.locator(".case .saved")).to_have_count(3)
    assert answers() == dict(zip(numbers, [1, 0, lk.UNKNOWN], strict=True))
    strike(page, "u")
    expect(page.locator(".case .saved")).to_have_count(2)
    assert given.disputed(queue.journal) == 1


def test_a_proposal_becomes_a_class_which_is_then_renamed_and_merged(contexts, server, queue):
    ada = sign_in(contexts(), server.link("Ada"), name=None)
    first = press(ada, queue, "c<i>Fish\n")
    dialog(ada, "Propose the class “<i>Fish”")
    ada.keyboard.press("ArrowDown")
    ada.keyboard.press("Enter")
    expect(ada.locator("#last")).to_contain_text("proposed “<i>Fish”✓ Saved")
    assert ada.locator("nav a:visible").all_inner_texts() == [
        "Queue",
        "Groups",
        "History",
        "Classes",
        "Status",
    ]

    cy = sign_in(contexts(), f"{server.link('Cy', lead=True)}#classes", name=None)
    expect(cy.locator(".proposed")).to_contain_text("For 1 item, by Ada")
    fits(cy)
    strike(cy, "j\n")
    expect(cy.get_by_text("Add the class, and answer 1 item")).to_be_enabled()
    fits(cy)
    cy.keyboard.press("Tab")
    cy.keyboard.type("Has <b>fins\n")
    saved(cy)
    expect(cy.locator(".proposed")).to_have_count(0)
    expect(cy.locator("#class-list li")).to_have_count(4)
    assert server.run.reviews()["label_name"].to_dict() == {first.number: "<i>Fish"}

    # Ada's page has been open all along, and takes up each change.
    strike(ada, "c")
    with ada.expect_response("**/api/news"):
        expect(ada.locator(".picker")).to_be_visible()
    look(ada)
    strike(cy, "/paja\n", "\n")
    dialog(cy, "The class “pájaro”")
    cy.keyboard.press("Control+a")
    cy.keyboard.type("bird\n")
    expect(cy.locator("dialog")).to_have_count(0)
    strike(cy, "/tabby\n", "mdog\n")
    dialog(cy, "This cannot be undone")
    cy.keyboard.press("Shift+Tab")
    strike(cy, "\n")
    expect(cy.locator("#class-list")).to_contain_text("No class has")
    second = on_screen(ada, queue)
    ada.keyboard.type("fish")
    expect(ada.locator(".matches li").first).to_have_text("<i>FishHas <b>fins")
    ada.keyboard.press("Enter")
    expect(ada.locator(".choices")).to_contain_text("bird")
    expect(ada.locator(".choices")).not_to_contain_text("tabby")
    saved(ada)
    assert server.run.repository.class_names[1:] == ("bird", "<i>Fish")
    assert server.run.reviews()["label_name"].to_dict() == dict.fromkeys(
        [first.number, second.number], "<i>Fish"
    )


def test_a_whole_group_becomes_a_class_in_one_step(context, server, queue):
    group = server.client.get("api/status").json()["groups"][0]["records"]
    plain = queue.for_bulk(group)
    spots = sorted(set(group) - set(plain))
    queue.review({plain[0]: lk.UNKNOWN, spots[0]: lk.UNKNOWN, plain[1]: 0}, "Ada")
    page = sign_in(context, f"{server.link('Cy', lead=True)}#groups", name=None)
    expect(page.locator(".group-action button")).to_be_visible()
    tab_to(page, "Make it a class")
    expect(page.get_by_text(f"Add the class, and answer {len(plain)} items")).to_be_enabled()
    page.keyboard.type("strange\n")
    saved(page)
    labels = server.run.reviews()["label_name"]
    assert set(labels.index[labels == "strange"]) == {*plain, spots[0]} - {plain[1]}


def test_a_lead_makes_a_link_and_revokes_it(contexts, server, queue, answers):
    cy = sign_in(contexts(), f"{server.address}#team", name=None)
    expect(cy.locator("#links")).to_contain_text("Nobody has")
    strike(cy, "+<b>Di\n")
    dialog(cy, "cannot be shown again")
    di = sign_in(contexts(), cy.locator(".link input").input_value(), name=None)
    item = press(di, queue, "n")
    saved(di)
    cy.keyboard.press("Escape")
    strike(cy, "jd")
    dialog(cy, "Revoke the link of <b>Di?")
    cy.keyboard.press("Shift+Tab")
    cy.keyboard.press("Enter")
    expect(cy.locator("#links")).to_contain_text("Revoked")
    fits(cy)
    press(di, queue, "n")
    expect(di.locator("#alerts")).to_contain_text("has been revoked")

    # What Di could not send is not stored under the name of the next person at this browser.
    eve = sign_in(di.context, server.link("Eve"), name=None)
    expect(eve.locator("#alerts")).to_contain_text("1 action of another reviewer")
    assert server.run.reviews()["reviewer"].to_dict() == {item.number: "<b>Di"}


@pytest.mark.filterwarnings("ignore:No threshold", "ignore:The guarantee is waiting")
def test_the_status_follows_the_journal_and_its_buttons_work(contexts, server, queue, monkeypatch):
    def content(*arguments):
        found = original(*arguments)
        found["html"] += f"<p id=answered>{queue.counts().answered}</p>" + "".join(
            f"<button id=do-{x} data-action={x}>{x}</button>" for x in ("learn", "review")
        )
        return found

    original = status_page.content
    monkeypatch.setattr(status_page, "content", content)
    ada = sign_in(contexts(), f"{server.link('Ada')}#status", name=None)
    expect(ada.locator("#answered")).to_have_text("0")
    expect(ada.locator("#do-learn")).to_be_hidden()
    ada.click("#do-review")
    on_screen(ada, queue)
    ada.close()

    cy = sign_in(contexts(), f"{server.link('Cy', lead=True)}#status", name=None)
    cy.focus("#do-learn")
    # The longer the status took, the longer the page waits before it asks again.
    leave(cy, 300)
    queue.decide(queue.for_bulk(range(300))[:5], 0, "Bo", "key")
    expect(cy.locator("#answered")).to_have_text("5")
    expect(cy.locator("#do-learn")).to_be_focused()
    # The view beside it asks for the news, which then arrive after `learn` has begun.
    with withheld(cy, "news"):
        strike(cy, "[", "]")
        look(cy)
        cy.press("#do-learn", "Enter")
        expect(cy.locator("#alerts")).to_contain_text("Learning from the answers")
    expect(cy.locator("#alerts button")).to_have_text("Dismiss")
    assert cy.locator("#alerts p").text_content() == str(server.run.last_learn)
    assert len(server.run.repository) == 300 + 600 + 5
