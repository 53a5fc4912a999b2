from pathlib import Path

import numpy as np
import pytest

from benchmarks.loop import changes, month, retraining, service
from benchmarks.loop.stream import Day, Labelled, Stream


def short_stream(folder=None, seed=0):
    """Three classes that lie well apart, and from the second of four days on a fourth."""
    random = np.random.default_rng(seed)

    def drawn(count, classes):
        labels = random.integers(classes, size=count)
        inputs = 4 * np.eye(4, 6)[labels] + random.normal(size=(count, 6))
        return Labelled(inputs.astype(np.float32), np.array(list("abcd"))[labels])

    return Stream(drawn(200, 3), drawn(400, 3), [drawn(200, x) for x in (3, 4, 4, 4)], 0.1)


@pytest.mark.parametrize("change", ["steady", "new", "meaning"])
def test_a_month_changes_on_day_9_and_repeats_no_input(monkeypatch, change):
    # The classes differ in size, so that some draws leave too few usual questions.
    labels = np.repeat(np.arange(77), np.linspace(75, 265, 77).astype(int))
    questions = {"x": np.arange(len(labels))[:, None], "y": labels}
    monkeypatch.setattr(changes, "_questions", lambda folder: questions)
    for seed in range(5):
        stream = changes.banking(change, Path(), seed)
        parts = stream.train, stream.heldout, *stream.days
        assert [len(part.labels) for part in parts] == [1000, 1000] + [400] * 24
        rows, names = (np.concatenate(x).ravel() for x in zip(*parts, strict=True))
        assert len(set(rows)) == len(rows)
        truth, calm = labels[rows.astype(int)], 2000 + 8 * 400
        meant = dict(zip(truth[:calm], names[:calm], strict=True))
        assert all(meant[x] == name for x, name in zip(truth[:calm], names, strict=False))
        later = list(zip(truth[calm:], names[calm:], strict=True))
        assert np.mean([x not in meant for x, _ in later]) == 0.2 * (change == "new")
        assert len({x for x, name in later if meant.get(x, name) != name}) == 7 * (
            change == "meaning"
        )


def test_the_figures_leave_no_day_out():
    days = [Day(100, 80, 2, 25)] * 4 + [Day(100, 0, 0, 100), Day(100, 80, 22, 25)]
    np.testing.assert_allclose(month.figures(days), [7.5, 15, 37.5, 40, 1])
    assert month.row([days, days[:4]], 0.05)[:3] == ["5%", "1 of 2", "5.0"]


def test_retraining_learns_a_new_class_and_counts_its_spot_checks():
    days = retraining.live(short_stream(), 0)
    assert days[-1].accepted > 180 and days[-1].wrong < 10 < days[1].wrong
    assert all(day.seen > day.inputs - day.accepted for day in days)


@pytest.mark.slow
def test_layerknn_lives_through_the_stream():
    days = service.live(short_stream())
    assert [day.inputs for day in days] == [200] * 4
    assert days[0].accepted > 150 and days[0].wrong < 10
    assert all(day.seen >= day.inputs - day.accepted for day in days)


def test_runs_are_cached_and_the_table_counts_them(monkeypatch, capsys):
    lived = []

    def live(stream, learning):
        lived.append(learning)
        return [Day(100, 50, 1, 60)] * 5

    monkeypatch.setitem(changes.MONTHS, "new", ("Short", short_stream))
    monkeypatch.setattr(service, "live", live)
    command = ["--data", ".", "--months", "new", "--loops", "no-learn", "--seeds", "0"]
    month.main(command)
    month.main([*command, "1"])
    month.main([*command, "1", "2", "--cached"])
    assert lived == [False, False]
    line = "| Short | layerknn, no learn | 10% | 2 of 2 | 2.0 | 2.0 | 60.0 | 60.0 | 0.0 |"
    assert capsys.readouterr().out.splitlines()[-1] == line
    month.main([*command, "--again", "--days"])
    assert len(lived) == 3 and "| 5 | 100 | 50 | 1 | 60 |" in capsys.readouterr().out
