"""Damaged files are named, or made again, and never reach a kernel unchecked."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layerknn as lk
from layerknn.search import engine
from layerknn.search.kernels.metrics import METRICS
from layerknn.store import manifest


def alter(path, offset=-40):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    with path.open("r+b") as file:
        file.write(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "altered": alter,
    "header": lambda path: alter(path, 21),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("role", ["layer0", "ids", "labels"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_names_every_damaged_file(repo, damage, role):
    paths = list(repo.path.glob(f"shards/*.{role}.npy"))
    for path in paths:
        DAMAGE[damage](path)
    with pytest.raises(lk.Error) as caught:
        repo.verify()
    assert all(path.name in str(caught.value) for path in paths)
    if (damage, role) != ("altered", "layer0"):  # Opening does not read the vectors.
        with pytest.raises(lk.Error, match=f"{role}.npy is damaged"):
            lk.Repository.open(repo.path)


def test_uncommitted_files_are_ignored_and_only_ours_are_cleaned_up(repo, leftovers):
    for name in (f"shards/{'a' * 32}.layer0.npy", "shards/notes.txt", "notes.txt"):
        (repo.path / name).write_text("?")
    repo.verify()
    repo.relabel([0], [1])
    assert leftovers(repo.path) == {"notes.txt"}


def test_compaction_does_not_hide_damage(repo, rows):
    for path in repo.path.glob("shards/*.layer0.npy"):
        alter(path)
    for change in (lambda: repo.add(*rows(30)), lambda: repo.remove([0])):
        with pytest.raises(lk.Error, match="checksum"):
            change()


def test_vectors_truncated_while_open(repo, rows):
    repo.search(rows(1)[0])
    DAMAGE["emptied"](next(repo.path.glob("shards/*.layer0.npy")))
    with pytest.raises(lk.Error, match="truncated"):
        repo.search(rows(1)[0])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.slow
def test_vectors_overwritten_with_nan(tmp_path, rows, metric, kernels, monkeypatch):
    monkeypatch.setattr(engine.Kernels, "wanted", lambda *_: kernels)
    repo = lk.Repository.create(tmp_path, metric)
    repo.add(*rows(30))
    repo.search(rows(1)[0])
    np.load(next(tmp_path.glob("shards/*.layer0.npy")), mmap_mode="r+")[:] = np.nan
    for reader in (repo, lk.Repository.open(tmp_path)):
        with pytest.raises(lk.Error, match='vectors of layer "conv" are damaged'):
            reader.search(rows(1)[0])


@pytest.mark.parametrize("damage", DAMAGE)
def test_derived_data_is_made_again(repo, rows, damage, indexing):
    queries = rows(4, seed=9)[0]
    expected = repo.search(queries, 5)
    saved = {path: path.read_bytes() for path in repo.path.glob("derived/*")}
    assert len(saved) == 2
    for path in saved:
        DAMAGE[damage](path)
    repo.verify()
    reader = repo if damage == "emptied" else lk.Repository.open(repo.path)
    assert np.array_equal(reader.search(queries, 5).ids, expected.ids)
    assert {path: path.read_bytes() for path in saved} == saved


def test_derived_data_survives_small_changes_and_goes_with_its_rows(repo, rows, indexing):
    repo._prepare()
    saved = set(repo.path.glob("derived/*"))
    repo.add(*rows(1))
    repo.relabel([0], [9])
    assert set(repo.path.glob("derived/*")) == saved
    repo.remove([0])
    assert not list(repo.path.glob("derived/*"))


def rewrite(repo, edit, signed=True):
    path = repo.path / manifest.NAME
    content = json.loads(path.read_text())
    checksum = content.pop("checksum")
    edit(content)
    checksum = manifest._checksum(content) if signed else checksum
    path.write_text(json.dumps({**content, "checksum": checksum}))


@pytest.mark.parametrize("name", ["../../x.npy", "/etc/passwd", f"../{'a' * 32}.ids.npy"])
def test_a_manifest_that_points_outside_is_refused(repo, name):
    rewrite(repo, lambda content: content["shards"][0]["files"]["ids"].update(name=name))
    with pytest.raises(lk.Error, match="outside"):
        lk.Repository.open(repo.path)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 4}, "Upgrade"), ({"metric": "cosine"}, "checksum")]
)
def test_a_newer_or_edited_manifest_is_refused(repo, change, message):
    rewrite(repo, lambda content: content.update(change), signed=False)
    with pytest.raises(lk.Error, match=message):
        lk.Repository.open(repo.path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys:
        yield node, key
        yield from places(node[key])


@settings(max_examples=300)
@given(data=st.data())
@pytest.mark.slow
def test_any_manifest_is_read_or_refused(repo, rows, data):
    path = repo.path / manifest.NAME
    original = path.read_bytes()

    def edit(content):
        spots = list(places(content))
        node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        if data.draw(st.booleans()):
            node[key] = data.draw(VALUES)
        else:
            del node[key]

    try:
        rewrite(repo, edit)
        if data.draw(st.integers(0, 9)) == 0:
            path.write_bytes(original[: data.draw(st.integers(0, 999))] + data.draw(st.binary()))
        table = lk.Repository.open(repo.path).search(rows(1)[0], 3)
        assert np.array_equal(table.labels, repo.labels[table.ids])
    except lk.Error:
        pass
    finally:
        path.write_bytes(original)
