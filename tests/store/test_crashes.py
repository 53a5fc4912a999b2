"""A failure or a kill at any step of a change leaves the old state or the new one."""

import errno
import io
import itertools
import multiprocessing
import os
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.store import attachments

CHANGES = {
    "add": lambda repo, rows: repo.add(*rows(2, seed=2)),
    "add and compact": lambda repo, rows: repo.add(*rows(20, seed=2)),
    "relabel": lambda repo, rows: repo.relabel([0, 29], [8, 9]),
    "upgrade": lambda repo, rows: repo.relabel([0, 29], [lk.UNKNOWN, 9]),
    "remove": lambda repo, rows: repo.remove([0, 29]),
}


def sabotage(monkeypatch, step, strike):
    """Calls `strike` in the `step`-th write, sync, rename or deletion, after half of a write."""
    steps = itertools.count()

    def guarded(function):
        def call(*arguments, **options):
            if next(steps) == step:
                strike()
            return function(*arguments, **options)

        return call

    class File(io.FileIO):
        def write(self, data):
            data = bytes(data)
            half = super().write(data[: len(data) // 2])
            return half + guarded(super().write)(data[half:])

    def open_path(path, mode="r", buffering=-1, encoding=None, *rest, real=Path.open, **options):
        if mode in ("r", "rb"):
            return real(path, mode, buffering, encoding, *rest, **options)
        file = File(path, mode.replace("b", ""))
        return file if "b" in mode else io.TextIOWrapper(file, encoding)

    monkeypatch.setattr(Path, "open", open_path)
    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return steps


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fail_at(step, change):
    """Whether `change` has that many steps."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        steps = sabotage(monkeypatch, step, full_disk)
        try:
            change()
        except lk.Error as error:
            assert "No space left on device" in str(error)
        return next(steps) > step


def kill_at(step, change):
    def child():
        sabotage(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        change()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.filterwarnings("ignore:.*could not be deleted")
@pytest.mark.parametrize("interrupt", [fail_at, kill_at])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_old_state_or_new(repo, rows, content, leftovers, tmp_path, name, interrupt):
    def copy(number):
        return lk.Repository.open(shutil.copytree(repo.path, tmp_path / str(number)))

    finished = copy("finished")
    CHANGES[name](finished, rows)
    states, seen = [content(repo.path), content(finished.path)], set()
    for step in itertools.count():
        victim = copy(step)
        if not interrupt(step, lambda victim=victim: CHANGES[name](victim, rows)):
            break
        seen.add(states.index(content(victim.path)))
        victim.relabel([], [])
        assert not leftovers(victim.path)
    assert seen == {0, 1}
    assert step > 8


@pytest.mark.parametrize("interrupt", [fail_at, kill_at])
@pytest.mark.parametrize("next_comes", ["reader", "writer"])
@pytest.mark.slow
def test_an_attached_file_changes_with_the_rows(
    repo, rows, leftovers, tmp_path, interrupt, next_comes
):
    def change(victim):
        with victim._transaction() as change:
            change.append(*rows(2, seed=2))
            count = str(len(change.staged()))
            change.attach("count.json", lambda path: path.write_text(count))

    (repo.path / "count.json").write_text("30")
    seen = set()
    for step in itertools.count():
        victim = lk.Repository.open(shutil.copytree(repo.path, tmp_path / str(step)))
        if not interrupt(step, lambda victim=victim: change(victim)):
            break
        if next_comes == "writer":
            victim.relabel([0], [7])
            assert leftovers(victim.path) == {"count.json"}
        count = int(attachments.current(victim.path, "count.json").read_text())
        assert count == len(lk.Repository.open(victim.path))
        seen.add(count)
    assert seen == {30, 32}
    assert (victim.path / "count.json").read_text() == "32"


@pytest.mark.filterwarnings("ignore:The previous detector had")
@pytest.mark.slow
def test_a_killed_upgrade_of_a_first_release_run_leaves_one_that_answers(tmp_path):
    first = Path(__file__).parents[1] / "data" / "run-v1"
    model, inputs = runpy.run_path(f"{first}/v1_model.py")["make"](), np.load(first / "inputs.npz")
    found = lk.capture(model, inputs["x"])

    def upgrade(path):
        """What `learn` commits: a row of no class, and a detector in the new format."""
        with lk.Repository.open(path)._transaction() as change:
            change.append({x: found[x][:1] + 1 for x in found}, [lk.UNKNOWN], ["new"])
            change.attach(attachments.DETECTOR, lambda target: shutil.copy(fitted, target))

    def state(path):
        monitor = lk.Monitor.open(path, model)
        monitor.repository.verify()
        return len(monitor.repository), monitor.assess(inputs["x"]).error_probability.tolist()

    old, new = (shutil.copytree(first / "run", tmp_path / name) for name in ("old", "new"))
    fitted = old / attachments.DETECTOR
    upgrade(new)
    noisy = np.float32(np.random.default_rng(0).normal(inputs["x"].repeat(4, axis=0), 0.1))
    lk.Monitor.open(new, model).fit((noisy, np.arange(len(noisy)) % 3), k=5)
    fitted, states, seen = new / attachments.DETECTOR, [state(old), state(new)], set()
    for step in itertools.count():
        victim = shutil.copytree(old, tmp_path / str(step))
        if not kill_at(step, lambda victim=victim: upgrade(victim)):
            break
        seen.add(states.index(state(victim)))
    assert seen == {0, 1}


def test_a_killed_create_can_be_repeated(tmp_path):
    assert kill_at(0, lambda: lk.Repository.create(tmp_path))
    assert len(lk.Repository.create(tmp_path)) == 0


@pytest.mark.parametrize("interrupt", [fail_at, kill_at])
def test_saving_a_detector(repo, rows, tmp_path, interrupt):
    layers, labels = rows(60, seed=3)
    table, logits = repo.search(layers, 5), layers["conv"][:, :4]
    old, new = (lk.Detector.fit(table, logits, labels, m) for m in ("paper", "evidence"))
    path, seen = tmp_path / "detector.json", set()
    states = [d.assess(table, logits).error_probability.tolist() for d in (old, new)]
    for step in itertools.count():
        old.save(path)
        assert not list(tmp_path.glob(".*"))
        if not interrupt(step, lambda: new.save(path)):
            break
        loaded = lk.Detector.load(path)
        seen.add(states.index(loaded.assess(table, logits).error_probability.tolist()))
    assert seen == {0, 1}
