"""One run through its life. At each step, every surface agrees with the next `assess`."""

import html
import json
import re
import time

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main
from layerknn.journal import recorder
from layerknn.web import status_page

NAMES, COLUMNS = ["billing", "login", "refund"], ["a", "b", "c", "delay", "e"]


class Desk:
    """A monitor on a table, whose spot checks are drawn from a seed."""

    def __init__(self, folder, monkeypatch, **asked):
        self.random, self.folder, self.truth = np.random.default_rng(0), folder, {}
        draw = recorder.draw
        monkeypatch.setattr(recorder, "draw", lambda x, y, _, **z: draw(x, y, self.random, **z))
        train = self.tickets(600)
        model = LogisticRegression().fit(*train)
        self.monitor = lk.Monitor.build(model, train, folder / "run", class_names=NAMES)
        self.monitor.fit(self.tickets(1_200), max_risk=0.05, **asked)

    def tickets(self, count, new=0.0, wrong=0.0):
        labels = self.random.integers(3, size=count)
        values = 2.6 * np.eye(3, 5)[labels] + self.random.normal(size=(count, 5))
        odd = self.random.random(count) < new
        values[odd, 3] += 7
        labels = (labels + (self.random.random(count) < wrong)) % 3
        return pd.DataFrame(values, columns=COLUMNS), np.where(odd, lk.UNKNOWN, labels)

    def work(self, tickets, **how):
        result = self.monitor.assess(tickets[0], record=True, **how)
        self.truth |= dict(zip(result.records.tolist(), tickets[1].tolist(), strict=True))

    def answer(self):
        numbers = self.monitor.queue().index
        self.monitor.review(numbers, [self.truth[x] for x in numbers])

    def agreed(self, **kind):
        """The status, once its surfaces have been compared with `assess` on such inputs."""
        monitor, page, report = self.monitor, self.folder / "s.html", self.folder / "r.html"
        status, run = monitor.status(), str(monitor.repository.path)
        printed = CliRunner().invoke(main, ["status", run, "--json", "--out", str(page)])
        assert printed.exit_code == 3 * status.alert
        assert json.loads(printed.stdout) == status.to_dict()
        assert " ".join(str(status).split()).startswith(status.headline)
        assert (status.tone == "alert") == status.alert
        shown = html.unescape(page.read_text("utf-8"))
        assert f"<h2>{status.headline}</h2>" in shown
        assert f"{1 - status.now.accepted_share:.0%} of inputs</strong>" in shown
        assert ("✓ No change found" in shown) == (status.drift_tested and not status.drift)
        assert status.open_items == len(monitor.queue())

        inputs, _ = self.tickets(600, **kind)
        batch, overview = monitor.status(inputs), monitor.report(inputs, report).read_text("utf-8")
        accepted = monitor.assess(inputs).accepted
        assert batch.review_share == pytest.approx(1 - accepted.mean())
        assert ('id="alert"' in overview) == batch.alert
        if not monitor.void:
            assert f"<h2>{(~accepted).sum()} of 600 predictions need" in overview
            assert ("can be used without a person" in overview) == (not batch.alert)
        assert status.now.accepted_share == pytest.approx(accepted.mean(), abs=0.12)
        return status


@pytest.mark.filterwarnings("ignore:The repository has changed")
def test_every_surface_agrees_with_the_next_assess(tmp_path, monkeypatch):
    desk = Desk(tmp_path, monkeypatch)
    monitor, stale = desk.monitor, desk.tickets(1_000)
    status = desk.agreed()
    assert (status.alert, status.drift_tested, status.tone) == (False, False, "neutral")

    desk.work(desk.tickets(600, new=0.25))
    status = desk.agreed(new=0.25)
    assert (status.drift, status.drift_columns) == (True, ("delay",))
    assert (status.next_step.action, "new kind" in status.now.reasons[0]) == ("review", True)

    desk.answer()
    assert monitor.status().next_step.action == "learn"
    status = monitor.learn().status()
    assert (status.drift, status.drift_tested, status.now.measured) == (True, False, False)
    for _ in range(2):
        desk.work(desk.tickets(300, new=0.25))
        desk.answer()
    status = desk.agreed(new=0.25)
    assert (status.alert, status.past[0][-26:]) == (False, " and that has been learnt.")
    assert status.to_frame()["new_detector"].any()

    desk.work(desk.tickets(600, new=0.25, wrong=0.4), spot_check=0.4)
    assert monitor.status().budget != "broken"
    desk.answer()
    status = desk.agreed(new=0.25)
    assert (status.budget, status.now.accepted_share < 0.5) == ("broken", True)

    monitor.learn().add_classes(["other"])
    assert desk.agreed(new=0.25).budget == "broken"
    monitor.calibrate(stale)
    status = desk.agreed(new=0.25)
    assert (status.budget, status.inputs) == ("broken", 1_800)

    lk.Repository.open(monitor.repository.path).relabel(
        [0], [(monitor.repository.labels[0] + 1) % 3]
    )
    status = desk.agreed()
    assert status.headline.startswith("Nothing is accepted, and the error budget is broken")
    assert status.next_step.action == "learn"


def test_a_segment_that_is_held_back_comes_before_calm_ones(tmp_path, monkeypatch):
    desk = Desk(tmp_path, monkeypatch)
    inputs, _ = desk.tickets(1_200)
    accepted = desk.monitor.assess(inputs).accepted
    desk.monitor.assess(inputs[accepted], record=True, segment="calm")
    desk.monitor.assess(inputs[~accepted][:1], record=True, segment="a single input")
    desk.monitor.assess(desk.tickets(60, new=1)[0] + [0, 0, 0, 50, 0], record=True, segment="held")
    frame = desk.monitor.status().to_frame("segment")
    assert frame["review_share"].round().to_dict() == {"held": 1, "calm": 0, "a single input": 1}
    assert frame.index.tolist() == ["held", "calm", "a single input"]


def test_segments_and_days_go_by_the_inputs_own_tags(tmp_path, monkeypatch):
    desk, now = Desk(tmp_path, monkeypatch), time.time()
    monitor, ago = desk.monitor, desk.random.integers(14, size=1_400)
    desk.work(desk.tickets(1_400), segment="acme", time=now - 86_400 * ago, spot_check=0.2)
    desk.work(desk.tickets(150, wrong=0.25), segment=7, time=now - 86_400 * 5, spot_check=1)
    desk.work(desk.tickets(1_000), segment="zenith", time=now - 86_400 * 20, spot_check=0.2)
    desk.answer()
    status = monitor.status()
    assert (status.alert, status.broken_segments) == (True, ("7",))
    assert status.to_frame("segment").index[0] == "7"
    assert status.to_frame("segment")["budget"].eq("broken").sum() == 1
    assert status.to_frame()["inputs"].tolist()[-5:] == np.bincount(ago)[4::-1].tolist()
    assert len(status.to_frame()) == 15
    small, large = monitor.status(segment=7), monitor.status(segment="acme")
    assert (small.inputs, small.budget, large.inputs, large.budget) == (
        150,
        "broken",
        1_400,
        "unknown",
    )
    assert monitor.status(since="36h").inputs == (ago <= 1).sum()
    words = ["status", str(monitor.repository.path), "--segment"]
    assert CliRunner().invoke(main, [*words, "7"]).exit_code == 3
    assert '"acme"' in CliRunner().invoke(main, [*words, "acne"]).stderr
    page = lk.write_status(monitor, tmp_path / "s.html").read_text("utf-8")
    assert re.search(r'id="segments".*?<td>7 ?<span class="badge broken"', page, re.DOTALL)


@pytest.mark.filterwarnings("ignore:The class_risk")
def test_the_slider_has_the_cost_of_all_budgets(tmp_path, monkeypatch):
    detector = Desk(tmp_path, monkeypatch, class_risk={"login": 0.02}).monitor.detector
    curve, load = dict(status_page._curve(detector)), detector._policy.budget.review_share
    alone = detector._review_curve()
    assert curve[0.05] == pytest.approx(load, abs=1e-4)
    assert min(curve.values()) > alone.review_share.min() + 0.03


def test_it_says_what_corrected_answers_would_save(tmp_path, monkeypatch):
    desk = Desk(tmp_path, monkeypatch)
    desk.monitor.add_classes(["delivery"])
    for _ in range(3):
        inputs, labels = desk.tickets(400, new=0.25)
        desk.work((inputs, np.where(labels == lk.UNKNOWN, 3, labels)))
        desk.answer()
        desk.monitor.learn()
    (note,) = (x for x in desk.monitor.status().advice if '"corrected"' in x)
    assert '"delivery"' in note
    assert 18 < float(note.partition("%")[0]) < 30
