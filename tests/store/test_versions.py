"""Every change writes the current format version, and what earlier releases wrote stays valid."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.store import attachments, manifest

DATA = Path(__file__).parents[1] / "data"
STORED = sorted(path.parent for path in DATA.rglob(manifest.NAME))


def entries(folder):
    return json.loads((folder / manifest.NAME).read_text())


@pytest.fixture
def first(tmp_path):
    """A copy of a folder of version 1."""
    return shutil.copytree(DATA / "run-v1" / "run", tmp_path / "first")


def test_unknown_labels_are_stored(repo, rows):
    layers, _ = rows(2, seed=5)
    assert entries(repo.path)["version"] == 3
    repo.add(layers, [lk.UNKNOWN, 1])
    assert lk.Repository.open(repo.path).search(layers, 1).labels[:, 0, 0].tolist() == [-2, 1]
    repo.relabel([30, 0], [0, lk.UNKNOWN])
    assert repo.labels[0] == lk.UNKNOWN


@pytest.mark.parametrize("label", [-1, -3, -100])
def test_other_negative_labels_are_refused(repo, label):
    with pytest.raises(lk.Error, match=str(label)):
        repo.relabel([0, 1], [lk.UNKNOWN, label])


def test_a_folder_of_version_1_is_whole_after_its_first_change(first, content):
    before, (ids, labels, vectors) = entries(first), content(first)
    repo = lk.Repository.open(first)
    repo.relabel(ids[:1], labels[:1])
    assert entries(first) == before and before["version"] == 1
    repo.relabel(ids[:1], [lk.UNKNOWN])
    assert content(first) == (ids, [lk.UNKNOWN, *labels[1:]], vectors)
    changed = {key for key, value in entries(first).items() if value != before[key]}
    assert changed == {"version", "shards", "revision", "checksum"}


def test_a_file_that_a_killed_writer_left_pending_under_version_1_counts(first):
    (first / f"detector.json.{entries(first)['checksum'][:32]}.pending").write_text("new")
    assert attachments.current(first, attachments.DETECTOR).read_text() == "new"


@pytest.mark.parametrize("folder", STORED, ids=lambda path: str(path.relative_to(DATA)))
def test_a_stored_manifest_and_recipe_are_written_back_as_they_were(folder, tmp_path):
    stored = manifest.read(folder)
    manifest.write(tmp_path, stored)
    assert entries(tmp_path) == entries(folder)
    if (recipe := stored.metadata.get("capture")) is not None:
        written = CaptureRecipe.from_json(recipe).to_json() | {"version": recipe["version"]}
        assert json.dumps(written, sort_keys=True) == json.dumps(recipe, sort_keys=True)


def test_staged_rows_show_only_after_the_commit_and_can_be_taken_back(repo, rows, content):
    before, revision = content(repo.path), manifest.read(repo.path).revision
    with repo._transaction() as change:
        change.append(*rows(20, seed=5))
        staged = change.staged()
        assert (len(staged), content(repo.path)) == (50, before)
    assert manifest.read(repo.path) == staged.manifest
    with repo._transaction() as change:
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
