import io
import sys
import time

import pytest
import tqdm

from layerknn.core.progress import progress


@pytest.fixture
def work(monkeypatch):
    """`work(seconds, terminal)` gives what a bar writes in that many simulated seconds."""

    def run(seconds, terminal):
        clock, output = [0.0], io.StringIO()
        output.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stderr", output)
        monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        with progress("Working", seconds) as bar:
            for clock[0] in range(1, seconds + 1):
                bar.update()
        return output.getvalue()

    return run


def test_a_log_gets_a_few_plain_lines(work):
    text = work(70, terminal=False)
    counts = [line.split()[2] for line in text.splitlines()]
    assert counts == ["2/70", "32/70", "62/70", "70/70"]
    assert "\r" not in text and "\x1b" not in text


def test_a_terminal_gets_a_bar(work):
    assert work(70, terminal=True).count("\r") > 60


@pytest.mark.parametrize("terminal", [True, False])
def test_short_work_is_silent(work, terminal):
    assert work(1, terminal) == ""
