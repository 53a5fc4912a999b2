"""Runs and journals from commit 0b81c95 keep their vectors, digests and answers.

These need no framework. Never write the files in data/release-2 again: make new code read them.
"""

import json
from functools import partial

import pytest

import layerknn as lk
from tests import stored_release_2 as stored
from tests.stored_release_2 import CLASSES, Case

python = partial(stored.Python, "release_2_models.py")
command = partial(stored.Command, "release_2_models.py")
BOTH = ("retrained", "rewired")

CASES = [
    Case(
        "cli-table-estimator",
        command("soil_classifier", "soils"),
        python("soil_classifier()", "soils"),
        learnt=True,
    ),
    Case(
        "cli-text-column",
        command(
            *("column:said", "answers", "text_encoder"),
            options="--score-columns sure --unseen --max-risk 0.15",
            train="heldout",
        ),
        python("column:said", "answers", "text_encoder"),
        refuses=("rewired",),
    ),
    Case(
        "cli-image-function",
        command("image_scores", "image_paths", "image_encoder", "--views mirror"),
        python("image_scores", "images", "image_encoder"),
        refuses=BOTH,
    ),
    Case(
        "python-text-function",
        python("text_scores", "text_lists", "text_encoder", "backwards"),
        refuses=BOTH,
        learnt=True,
    ),
    Case(
        "python-table-estimator",
        python("regression()", "numbers", options={"metric": "euclidean"}),
        command("regression", "numbers"),
    ),
    Case(
        "python-sound-function",
        python("sound_scores", "sounds", "sound_encoder", options={"class_names": CLASSES}),
        command("sound_scores", "sound_paths", "sound_encoder"),
        refuses=BOTH,
    ),
]


class TestStoredRuns(stored.checks(CASES)):
    pass


def test_removing_a_row_takes_the_probes_words_along_and_keeps_the_journal(tmp_path):
    case = next(x for x in CASES if x.name == "python-text-function")
    run = case.unpacked(tmp_path)
    manifest = run / "manifest.json"
    description = json.loads(manifest.read_bytes())["metadata"]["classifier"]["probe"][
        "description"
    ]
    text = description["parts"][0][1]["values"][0]
    monitor = case.way.open(run)
    waiting, before = monitor.queue(), len(monitor.repository)

    with pytest.warns(UserWarning, match="no longer notices a changed function"):
        monitor.repository.remove(monitor.repository.ids[:1])

    assert text not in manifest.read_text("utf-8")
    monitor = case.way.open(run).review(waiting.index, waiting["second_opinion"])
    assert monitor.learn().last_learn.stored > 0
    assert len(lk.Repository.open(run)) >= before
