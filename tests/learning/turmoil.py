"""Eight recorders, a reviewer and a learner on one run, killed at random and started again.

Each writes a line to `acknowledged` once a call has returned. test_crashes.py compares.
"""

import itertools
import os
import signal
import sys
import time
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.loop.world import Inputs, World, recorded
from layerknn.journal.queue import Queue

PATH = Path(sys.argv[1])
LOG = os.open(PATH.with_name("acknowledged"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
random = np.random.default_rng(0)
run, inputs = World(PATH), Inputs.drawn(random, 900)
seen = run.observed(inputs)
result = run.detector._assess(seen)


def say(*words):
    os.write(LOG, f"{' '.join(map(str, words))}\n".encode())


def record(life):
    for turn in itertools.count():
        rows = (life * 37 + turn * 3 + np.arange(3)) % len(seen)
        ids = np.array([f"{life}/{turn}/{row}" for row in rows])
        recorded(run, replace(seen[rows], ids=ids), replace(result[rows], ids=ids), 0.3)
        say("recorded", *ids)
        time.sleep(0.03)


def review(_):
    queue = Queue(run.journal)
    while True:
        for item in queue.items(queue.take("tab", "Ada", 10), evidence=False):
            label = int(inputs.labels[int(item.id.split("/")[2])])
            for _ in range(2):
                queue.decide([item.number], label, "Ada", str(item.number))
            say("decided", item.number, label)
        time.sleep(0.02)


def learn(_):
    while True:
        with warnings.catch_warnings(action="ignore"):
            if run.learn(threads=1).last_learn.changed:
                say("learnt")


def start(job, life):
    if pid := os.fork():
        return pid
    try:
        job(life)
    finally:
        say("failed", traceback.format_exc().replace("\n", " | "))
        os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def count(word):
    return PATH.with_name("acknowledged").read_text().count(word)


jobs, lives = [record] * 8 + [review, learn], itertools.count()
pids = [start(job, next(lives)) for job in jobs]
try:
    end, killed, due = time.monotonic() + 600, 0, 0.0
    while (killed < 3 or count("learnt") < 2 or count("decided") < 100) and not count("failed"):
        assert time.monotonic() < end, "They make no progress."
        time.sleep(random.exponential(0.05))
        victim = random.integers(9)
        # The learner gets ever longer to live, so that it also finishes on a slow machine.
        if time.monotonic() > due:
            victim, killed = 9, killed + 1
            due = time.monotonic() + random.uniform(0.1, 0.3) * 2**killed
        kill(pids[victim])
        if victim == 9:
            assert not World(PATH).void
        pids[victim] = start(jobs[victim], next(lives))
finally:
    for pid in pids:
        kill(pid)
