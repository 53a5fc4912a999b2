import pandas as pd
import pytest
from playwright.sync_api import expect

import layerknn as lk
from tests.learning.pool.test_labelling import NAMES, encode, tickets
from tests.web.app.conftest import sign_in
from tests.web.browsing import strike

TEXTS, Y = tickets(300)
TEXTS[0] = "=HYPERLINK(1) <b>the</b> ant ants"


@pytest.fixture
def run(tmp_path):
    lk.Monitor.from_unlabelled(None, TEXTS, tmp_path / "run", class_names=NAMES, encoder=encode)
    return tmp_path / "run"


def test_the_app_learns_between_rounds_and_ends_with_a_download(server, context):
    def answer_all():
        queue = server.run.queue()
        server.run.review(queue.index, Y[queue["id"]])

    page = sign_in(context, server.address)
    expect(page.locator("#counts")).to_contain_text("The first round will tell")
    heading = page.locator(".heading h2")
    first = int(heading.text_content().removeprefix("Input #"))
    strike(page, "\n", str(Y[first] + 1))  # Nothing suggests a class yet, so Enter takes none.
    expect(page.locator("#counts")).to_contain_text("1 of 300 labelled by people")
    assert server.run.reviews()["label"].tolist() == [Y[first]]
    answer_all()
    page.reload()
    expect(page.locator("#counts")).to_contain_text("probably")
    expect(page.locator(".reason")).to_have_text(["Suggested answer Enter"])
    server.learnt()
    while not server.run.labels().attrs["proven"]:
        answer_all()
        server.learnt()
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the labels").click()
    table = pd.read_csv(download.value.path())
    assert table["text"].tolist() == [f"'{TEXTS[0]}", *TEXTS[1:]]
    assert table["label"].tolist() == server.run.labels()["label_name"].tolist()
    reviewer = {"X-Layerknn-Token": server.link("Bo").partition("token=")[2]}
    assert server.client.get("api/labels", headers=reviewer).status_code == 403
