"""A folder has format version 2 only while it holds what release 1.0 would misread."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.store import manifest, versions

LAYER = {"name": "fc", "shape": [3], "width": 3, "method": "flatten", "batch_axis": 0, "grid": []}
FIRST = {
    "capture": {"version": 1, "framework": "torch", "layers": [LAYER], "output": dict(LAYER)},
    "cli": {"version": 1, "input_kind": "text"},
}
ADDITIONS = {
    "a new entry": lambda m: m.update(encoder="minilm"),
    "a new field of the recipe": lambda m: m["capture"].update(views=["mirror"]),
    "a newer recipe": lambda m: m["capture"].update(version=2),
    "another kind of model": lambda m: m["capture"].update(framework="sklearn"),
    "a new pooling": lambda m: m["capture"]["layers"][0].update(method="first"),
    "a new field of the output": lambda m: m["capture"]["output"].update(key="logits"),
    "a new setting": lambda m: m["cli"].update(sample_rate=8000),
    "a new kind of input": lambda m: m["cli"].update(input_kind="audio"),
}


def version(repo):
    return json.loads((repo.path / "manifest.json").read_text())["version"]


def test_unknown_labels_are_stored_and_raise_the_version_while_they_last(repo, rows):
    layers, _ = rows(2, seed=5)
    assert version(repo) == 1
    repo.add(layers, [lk.UNKNOWN, 1])
    assert version(repo) == 2
    assert lk.Repository.open(repo.path).search(layers, 1).labels[:, 0, 0].tolist() == [-2, 1]
    repo.relabel([30, 0], [0, lk.UNKNOWN])
    assert (version(repo), repo.labels[0]) == (2, lk.UNKNOWN)
    repo.remove([0])
    assert version(repo) == 1


@pytest.mark.parametrize("label", [-1, -3, -100])
def test_other_negative_labels_are_refused(repo, label):
    with pytest.raises(lk.Error, match=str(label)):
        repo.relabel([0, 1], [lk.UNKNOWN, label])


@pytest.mark.parametrize("addition", ADDITIONS)
def test_metadata_that_the_first_release_does_not_know(repo, addition):
    metadata = copy.deepcopy(FIRST)
    for expected in (1, 2):
        with repo._transaction() as change:
            change.metadata.update(metadata)
        assert version(repo) == expected
        ADDITIONS[addition](metadata)


def test_what_the_first_release_wrote_stays_at_version_1():
    stored = manifest.read(Path(__file__).parents[1] / "data" / "run-v1" / "run")
    assert versions.needed(stored.metadata, []) == stored.version == 1


def test_staged_rows_show_only_after_the_commit_and_can_be_taken_back(repo, rows, content):
    stored, before = repo, content(repo.path)
    revision = stored.origin.revision
    with stored.transaction() as change:
        change.append(*rows(20, seed=5))
        staged = change.staged()
        assert (len(staged), content(repo.path)) == (50, before)
    assert manifest.read(repo.path) == staged.manifest
    with stored.transaction() as change:
        change.remove(np.arange(30, 50))
        change.restore(revision)
    assert (content(repo.path), manifest.read(repo.path).revision) == (before, revision)


def test_changes_of_every_kind_in_one_transaction(repo, rows):
    with repo._transaction() as change:
        change.relabel([1], [7])
        change.remove([0, 29])
        change.append(*rows(1), ids=[0])
        change.relabel([0, 28], [8, 9])
    labels = dict(zip(repo.ids.tolist(), repo.labels.tolist(), strict=True))
    assert (len(labels), labels[1], labels[0], labels[28]) == (29, 7, 8, 9)
