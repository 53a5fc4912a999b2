"""What the server sends and stores."""

import base64
import io
import os
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image

import layerknn as lk
from layerknn.journal.items import Item
from layerknn.journal.queue import Queue
from layerknn.web import app_content, status_page


def spot_checks(queue):
    return set(queue.journal.spot_checks()["number"].tolist())


def test_a_spot_check_looks_like_any_other_item(server, queue):
    items = server.post("next", count=100, have=[]).json()["items"]
    assert 0 < len(spot_checks(queue) & {item["record"] for item in items}) < len(items)
    fields = "choices", "class", "id", "pool", "record", "second", "text", "time"
    assert {(tuple(sorted(x)), len(x["choices"])) for x in items} == {(fields, 3)}


def test_an_item_that_awaits_a_second_answer_looks_like_any_other(server, queue):
    server.restart(second_share=1)
    first = server.post("next", count=3, have=[]).json()
    answer = {"kind": "answer", "records": first["held"][:1]}
    server.post("act", **answer, key="a", label=1)
    second = server.post("next", "other", "Bo", count=3, have=[]).json()
    assert (second["items"][0], second["counts"]["open"]) == (
        first["items"][0],
        first["counts"]["open"],
    )
    assert server.post("history", "other", "Bo").json()["cases"] == []
    assert server.post("act", "other", "Bo", **answer, key="b", label=2).json()["late"] == []


def test_a_waiting_answer_keeps_its_class_through_a_rename_and_a_merge(server, queue, run):
    before, names = server.client.get("api/run").json(), server.run.repository.class_names
    records = queue.take("tab", "Ada", 3)
    server.run.add_classes(["fish"]).rename_classes({names[0]: names[1], "pájaro": "bird"})
    for label, record in enumerate(records):
        server.post(
            "act", kind="answer", key=str(label), records=[record], label=before["numbers"][label]
        )
    assert server.run.reviews()["label_name"][records].tolist() == [names[1], names[1], "bird"]
    outdated = {"X-Layerknn-Version": before["version"]}
    assert server.client.get("api/status", headers=outdated).status_code == 412


@pytest.mark.both_databases
def test_a_class_is_added_once_and_its_guidance_follows_it(server):
    def now():
        data = server.client.get("api/run").json()
        return {
            name: data["guidance"].get(str(at)) for at, name in enumerate(data["classes"][2:], 2)
        }

    for name in ("Fish", "fish "):
        assert server.post("classes/add", name=name, guidance="Swims").json() == {"number": 3}
    assert "merge them" in server.post("classes/edit", label=2, name="FISH", guidance="").text
    server.post("classes/edit", label=2, name="bird", guidance="Flies")
    assert now() == {"bird": "Flies", "Fish": "Swims"}
    assert server.post("classes/merge", label=2, into=3).status_code == 400
    assert server.post("classes/merge", label=2, into=lk.UNKNOWN, confirmed=True).status_code == 400
    server.post("classes/merge", label=2, into=3, confirmed=True)
    assert now() == {"Fish": "Swims"}


def test_spot_checks_are_neither_offered_nor_answered_in_bulk(server, queue, answers):
    spots = spot_checks(queue)
    strange = [item.number for item in queue.items(range(300)) if "strange" in item.id]
    assert spots & set(strange)
    for wanted in ({"records": strange}, {"like": strange[0]}):
        offered = {item["record"] for item in server.post("gather", **wanted).json()["items"]}
        assert len(offered) > 10
        assert not offered & spots
    others = server.post("next", holder="other", count=100, have=[]).json()["held"]
    assert not offered & set(others)
    server.post("act", kind="answer", key="k", records=strange, label=1, bulk=True)
    assert set(answers()) == set(strange) - spots


def test_an_answer_counts_once_and_a_late_one_is_kept(server, queue, answers):
    answer = {"kind": "answer", "records": queue.take("tab", "Ada")}
    for _ in range(2):
        assert server.post("act", **answer, key="a", label=1).json() == {"answered": 1, "late": []}
    late = server.post("act", **answer, key="b", label=2, reviewer="Bo").json()
    assert late == {"answered": 1, "late": ["Ada"]}
    server.post("act", **answer | {"kind": "undo"}, key="a")
    server.post("act", **answer, key="a", label=1)
    assert list(answers().values()) == [2]


@pytest.mark.parametrize(
    "change",
    [{"label": 3}, {"label": -1}, {"label": None}, {"reviewer": " "}, {"records": [2**70]}],
)
def test_a_bad_answer_is_refused_in_words(server, queue, answers, change):
    answer = {"kind": "answer", "key": "k", "label": 0, "records": queue.take("tab", "Ada")}
    response = server.post("act", **answer | change)
    assert (response.status_code, response.text[-1], answers()) == (400, ".", {})


def test_corrections_need_a_confirmation_and_the_label_that_was_seen(server, run):
    changes = [["-train0</script>", 1, 0], ["-train1</script>", 2, 1]]
    assert server.post("relabel", changes=changes).status_code == 400
    outdated = server.post(
        "relabel", changes=[changes[0], ["-train1</script>", 0, 1]], confirmed=True
    )
    assert "Somebody else has changed" in outdated.text
    assert lk.Repository.open(run).labels[:2].tolist() == [1, 2]
    for _ in range(2):
        assert server.post("relabel", changes=changes, confirmed=True).json() == {"changed": 2}
    assert lk.Repository.open(run).labels[:2].tolist() == [0, 1]
    assert server.client.get("api/guarantees").json() == []


def test_evidence_outlives_removed_training_rows(server, run):
    (item,) = server.post("next", count=1, have=[]).json()["items"]
    lk.Repository.open(run).remove([item["pool"][0]["id"]])
    (item,) = server.post("next", count=1, have=[]).json()["items"]
    assert [("removed" in x, "text" in x) for x in item["pool"][:2]] == [
        (True, False),
        (False, True),
    ]


def test_the_app_follows_a_folder_that_now_holds_another_run(server, run):
    shutil.rmtree(run)
    repository = lk.Repository.create(run, class_names=["new", "classes"])
    repository.add({"layer": np.eye(2, dtype=np.float32)}, [0, 1])
    assert server.post("next", count=1, have=[]).status_code == 409
    assert '"classes":["new","classes"]' in server.client.get("api/run").text


def test_a_damaged_preview_does_not_hold_up_the_queue(server, queue):
    with queue.journal.database.writing() as connection:
        connection.execute("UPDATE samples SET preview = x'00'")
    (item,) = server.post("next", count=1, have=[]).json()["items"]
    assert "text" not in item and item["choices"]
    assert server.client.get("api/status").json()["groups"][0]["examples"][0].keys() == {"id"}


def test_an_item_that_another_tab_takes_meanwhile_leaves_the_group(server, queue, monkeypatch):
    hold = Queue.hold

    def too_late(self, numbers, *rest):
        hold(self, wanted[:1], "other")
        return hold(self, numbers, *rest)

    own = server.post("next", count=20, have=[]).json()["held"]
    wanted = queue.for_bulk(range(300), "tab")[::-1]
    wanted = [x for x in wanted if x not in own][:2] + [x for x in wanted if x in own][:1]
    monkeypatch.setattr(Queue, "hold", too_late)
    found = server.post("gather", records=wanted).json()["items"]
    assert {x["record"] for x in found} == set(wanted[1:])


def test_the_page_gives_no_rate_that_too_few_checks_back(reopened, tmp_path):
    monitor, file = reopened(), tmp_path / "status.html"
    status = monitor.status()

    def page(high):
        rate = replace(status.accepted_error_rate, value=0.051, low=0, high=high, labels=3)
        shown = replace(status, accepted_error_rate=rate)
        status_page.write_status(monitor, file, shown)
        return file.read_text(encoding="utf-8")

    assert "about <b>5.1%</b> are wrong" in page(0.2)
    assert "about <b>5.1%</b>" not in page(0.875)
    assert "too few checks to say" in page(0.875)


def test_a_budget_that_only_luck_proves_is_not_offered():
    risks, shares = np.array([0.01, 0.02, 0.03, 0.04, 0.05]), np.array([1, 0.3, 1, 0.2, 0.1])
    assert status_page.offered(risks, shares, 0.04, 0.04) == [(0.01, 1), (0.03, 1), (0.04, 0.2)]
    assert (0.02, 0.3) in status_page.offered(risks, shares, 0.02, 0.04)


ITEM = Item(1, "id", time.time() + 86_400, 0, 0, [0], None, b"", None, None)


def decoded(address):
    return io.BytesIO(base64.b64decode(address.partition(",")[2]))


def test_a_cut_text_is_shown_whole():
    item = replace(ITEM, source="a long text")
    assert app_content.with_whole_text({"text": "a lo…"}, item) == {"text": "a long text"}
    assert app_content.with_whole_text({"text": "other…"}, item) == {"text": "other…"}


def test_an_unchanged_picture_or_sound_is_shown_from_its_file(tmp_path):
    Image.new("RGB", (1800, 600), "red").save(picture := tmp_path / "a.png")
    soundfile.write(sound := tmp_path / "a.flac", np.zeros((80_000, 2)), 16_000)
    (secret := tmp_path / "b.png").write_text("no picture")

    def shown(kind, path):
        return app_content.with_file({kind: "preview"}, replace(ITEM, source=str(path)))[kind]

    assert Image.open(decoded(shown("image", picture))).size == (900, 300)
    assert soundfile.info(decoded(shown("audio", sound))).duration == 5
    os.utime(picture, (ITEM.time + 1, ITEM.time + 1))
    for path in (picture, secret, tmp_path / "gone.png"):
        assert shown("image", path) == shown("audio", path) == "preview"
