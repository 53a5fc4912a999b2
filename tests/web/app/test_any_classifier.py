"""The report and the app for models that are no networks, and for every kind of sample."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from playwright.sync_api import expect
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import HashingVectorizer

import layerknn as lk
from layerknn.web.report import Limits
from tests.web.app.conftest import UNLABELLED, saved, sign_in
from tests.web.browsing import strike

RATE = 8_000
PLAYED = "() => document.querySelector('.subject audio').played.length"
FILLER = " and so on" * 120


def table(path, random):
    """scikit-learn on a table with a category and gaps."""
    frame = pd.DataFrame({"age": random.integers(20, 70, 260).astype(float), "land": "Peru"})
    frame = frame.assign(plan=pd.Categorical(random.choice(["free", "paid"], 260)))
    labels = np.where(frame["age"] + random.normal(0, 8, 260) > 45, "stays", "leaves")
    frame = frame.astype({"land": "category"}).assign(age=frame["age"].mask(frame.index % 9 == 0))
    model = HistGradientBoostingClassifier(max_iter=5).fit(frame[:120], labels[:120])
    monitor = lk.Monitor.build(model, (frame[:120], labels[:120]), path)
    return monitor.fit((frame[120:240], labels[120:240])), frame[240:]


def column(path, random, previews=True):
    """Long texts with an encoder, and a hosted model's classes without any score."""
    labels = random.choice(["card", "loan", "fee"], 260)
    texts = [f"about my {label} {at}{FILLER} the end" for at, label in enumerate(labels)]
    said = np.where(random.random(260) < 0.3, random.permutation(labels), labels)
    frame = pd.DataFrame({"text": texts, "said": said, "label": labels})
    encoder = HashingVectorizer(n_features=64, binary=True)
    monitor = lk.Monitor.from_labelled(
        "column:said", frame[:230], path, encoder, max_risk=0.2, previews=previews
    )
    return monitor, frame[230:]


def private(path, random):
    return column(path, random, previews=False)


def sounds(path, random):
    """A function of audio files. The last ones are longer than a report keeps."""
    pitches, files = random.uniform(200, 800, 150), []
    for at, pitch in enumerate(pitches):
        files.append(str(path.with_name(f"{at}.flac")))
        moments = np.arange(8 * RATE if at >= 140 else RATE) / RATE
        soundfile.write(files[-1], np.sin(2 * np.pi * pitch * moments) / 2, RATE)

    def pitch_of(files):
        return np.array([[pitches[int(x.rpartition("/")[2][:-5])], 500] for x in files]) / 500

    labels = np.where(pitches + random.normal(0, 80, 150) > 500, "high", "low")
    monitor = lk.Monitor.from_labelled(
        *(lambda files: 4 * pitch_of(files), (files[:140], labels[:140]), path, pitch_of, None)
    )
    return monitor, files[140:]


@pytest.fixture
def made(request, tmp_path):
    monitor, inputs = request.param(tmp_path / "run", np.random.default_rng(0))
    monitor.assess(inputs, record=True, spot_check=1)
    return monitor, inputs


@pytest.fixture
def run(made):
    return made[0].repository.path


@pytest.fixture
def pages(made, context, server, tmp_path):
    """The report's queue, and then the app's. Each has an item answered, and its layers shown."""
    monitor, inputs = made

    def pages():
        report = monitor.report(inputs, tmp_path / "report.html")
        for address, name in ((f"{report.as_uri()}#review", None), (server.address, "Ada")):
            page = sign_in(context, address, name)
            page.wait_for_selector(".choose")
            strike(page, "e")
            expect(page.locator(".sentence")).not_to_contain_text("layer")
            assert page.evaluate(UNLABELLED) == []
            yield page
            strike(page, "n")
        saved(page)
        page.click("nav a[href='#status']")
        expect(page.locator("#load")).to_be_visible()
        assert len(monitor.reviews()) == 1

    return pages()


@pytest.mark.parametrize("made", [table], indirect=True)
def test_a_tables_rows_show_where_they_differ(pages):
    for page in pages:
        expect(page.locator(".subject dt")).to_have_text(["age", "land", "plan"])
        expect(page.locator(".examples .neighbour").first).to_contain_text("The same")
        expect(page.locator(".choices")).not_to_contain_text("Peru")


@pytest.mark.parametrize("made", [column], indirect=True)
def test_a_class_alone_has_no_confidence_and_long_texts_are_whole(pages):
    for page in pages:
        expect(page.locator(".long .subject")).to_contain_text(f"{FILLER} the end")
        expect(page.locator("#detail")).not_to_contain_text("confidence")
        if page.url.startswith("file:"):
            assert (page.locator("#risk polyline").count(), page.locator(".softmax").count()) == (
                1,
                0,
            )
            page.select_option("#sort", "doubt")
            expect(page.locator("#detail h2")).to_contain_text("Accepted with the second opinion")


@pytest.mark.parametrize("made", [private], indirect=True)
def test_without_previews_no_text_is_shown_or_kept(pages, tmp_path):
    for page in pages:
        expect(page.locator(".subject")).to_contain_text("Look it up by its id")
        assert "so on" not in page.content()
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"so on" in x.read_bytes()]


@pytest.mark.parametrize("made", [sounds], indirect=True)
def test_sounds_play_one_at_a_time(pages):
    for page, caption in zip(pages, ["The first 6 of 8.0 s", "8.0 s"], strict=True):
        expect(page.locator(".subject")).to_have_text(caption)
        # It does not come to an end by itself, however long the next steps take.
        page.locator(".subject audio").evaluate("x => { x.loop = true; }")
        strike(page, "p")
        page.wait_for_function(PLAYED)
        page.locator(".play").first.click()
        expect(page.locator(".subject audio")).to_have_js_property("paused", True)
        strike(page, "s")
        page.wait_for_function(PLAYED)


@pytest.mark.parametrize("made", [sounds], indirect=True)
def test_a_full_report_keeps_the_sounds_to_review_and_a_figure_draws_them(
    made, content, tmp_path, monkeypatch
):
    monitor, files = made
    monkeypatch.setattr("layerknn.web.report.LIMITS", Limits(listed=100, size=700_000))
    monkeypatch.setattr(lk.Assessment, "needs_review", property(lambda x: np.arange(len(x)) < 4))
    data = content(monitor.report(files, tmp_path / "report.html"))
    assert data["leftOut"]
    assert ["audio" in x for x in data["queue"] if "review" in x] == [True] * 4
    figure = lk.plot_neighbors(monitor.assess(files)[0], k=2)
    assert [len(axes.collections) for axes in figure.axes] == [1] * 3
