import pickle
import shutil
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import layerknn as lk
from layerknn.search.kernels import metrics

X = np.arange(12.0).reshape(4, 3)
Y = [0, 1, 2, 1]


@pytest.fixture
def repo(tmp_path):
    repository = lk.Repository.create(tmp_path / "repo", class_names=["a", "b", "c"])
    repository.add({"conv": X, "fc": X[:, :2]}, Y)
    return repository


def test_labels_may_be_class_names(repo):
    repo.add({"conv": X[:2], "fc": X[:2, :2]}, ["c", lk.UNKNOWN])
    repo.relabel([0], ["b"])
    assert repo.labels.tolist() == [1, 1, 2, 1, 2, lk.UNKNOWN]


def files(path):
    return {p: p.read_bytes() for p in path.rglob("*") if p.is_file()}


def test_reopens_with_everything(repo):
    opened = lk.Repository.open(str(repo.path))
    assert (len(opened), opened.layers, opened.metric) == (4, ("conv", "fc"), "braycurtis")
    assert opened.class_names == ("a", "b", "c")
    table = opened.search({"fc": X[2:3, :2], "conv": X[1:2]}, k=1)
    assert (table.layers, table.ids.tolist()) == (("conv", "fc"), [[[1], [2]]])
    assert table.labels.tolist() == [[[1], [2]]]


def test_shards_are_plain_npy_files(repo):
    (path,) = repo.path.glob("shards/*.layer0.npy")
    assert np.array_equal(np.load(path), X)


def test_default_ids_are_never_reused(repo):
    layers = {"conv": X[:1], "fc": X[:1, :2]}
    repo.remove([3])
    lk.Repository.open(repo.path).add(layers, [0])
    repo.add(layers, [0], ids=[70])
    repo.remove(repo.ids)
    repo.add(layers, [0])
    assert repo.ids.tolist() == [71]


@pytest.mark.parametrize("form", [list, np.array, pd.Series, lambda v: np.array(v, dtype="T")])
def test_string_ids_stay_as_typed(tmp_path, form):
    ids = ["007", "NA", "", "é \n/.."]
    repo = lk.Repository.create(tmp_path)
    repo.add({"x": X[:2]}, Y[:2], form(ids[:2]))
    repo.add({"x": X[2:]}, Y[2:], form(ids[2:]))
    repo.relabel("007", 9)
    table = lk.Repository.open(tmp_path).search({"x": X}, 1)
    assert (table.ids.ravel().tolist(), table.labels[0].item()) == (ids, 9)


GOOD = {"conv": X, "fc": X[:, :2]}
WITH_NAN = np.where(X[:, :2] == 7, np.nan, 1)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add", ({**GOOD, "fc": WITH_NAN}, Y), 'Sample 2 has the value nan in layer "fc"'),
        ("add", ({**GOOD, "conv": X + np.inf}, Y), 'Sample 0 has the value inf in layer "conv"'),
        ("add", ({**GOOD, "fc": X}, Y), "2 values per sample in the repository and 3"),
        ("add", ({"conv": X}, Y), "Capture the same layers"),
        ("add", ({**GOOD, "conv": X[:3]}, Y), '"conv" has 3, "fc" has 4'),
        ("add", ({**GOOD, "conv": X * 1j}, Y), "real numbers"),
        ("add", ({**GOOD, "conv": [[1], [1, 2]]}, Y), "as an array"),
        ("add", ({"x": np.broadcast_to(0, (4, 2**22 + 1))}, Y), "1 to 4,194,304"),
        ("add", (dict.fromkeys(map(str, range(1025)), X), Y), "over the limit of 1,024"),
        ("add", (GOOD, Y[:3]), "4 samples but 3 labels"),
        ("add", (GOOD, [0, 1, -100, 3]), "from 0 to 2, but they include -100, 3"),
        ("add", (GOOD, [0, 1, 0.5, 1]), "0.5"),
        ("add", (GOOD, list("abda")), '"d" is not one of the'),
        ("add", (GOOD, np.eye(4)), "one-hot"),
        ("add", (GOOD, Y, [7, 8, 9, 3]), "3 repeat"),
        ("add", (GOOD, Y, [7, 8, 9, 9]), "9 repeat"),
        ("add", (GOOD, Y, [7, 8]), "4 samples but 2 ids"),
        ("add", (GOOD, Y, list("wxyz")), "cannot be mixed"),
        ("add", (GOOD, Y, [7, 8, 9, "a"]), "int and str"),
        ("add", (GOOD, Y, [7.5, 8.5, 9.5, 2.5]), "float"),
        ("relabel", ([1, 44], [0, 0]), "no rows with the ids 44"),
        ("relabel", ([1, 2], [0]), "2 samples but 1 labels"),
        ("relabel", ([1], [3]), "from 0 to 2"),
        ("remove", (["1"],), 'no rows with the ids "1"'),
        ("remove", ([True, False, False, True],), "bool"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(repo, method, arguments, message):
    before = files(repo.path)
    with pytest.raises(lk.Error, match=message) as caught:
        getattr(repo, method)(*arguments)
    assert isinstance(caught.value, ValueError)
    assert files(repo.path) == before
    repo.add(GOOD, Y)
    assert repo.ids.tolist() == list(range(8))


def test_rows_that_do_not_fit_on_the_disk_are_refused_unread(tmp_path, monkeypatch):
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(10**9))
    with pytest.raises(lk.Error, match=r"needs 160\.0 GB"):
        lk.Repository.create(tmp_path).add({"x": np.broadcast_to(0, (40_000, 10**6))}, [0] * 40_000)


def test_creating_never_overwrites(repo, tmp_path):
    with pytest.raises(lk.Error, match="already holds a repository"):
        lk.Repository.create(repo.path)
    with pytest.raises(lk.Error, match='not empty: it holds "repo"'):
        lk.Repository.create(tmp_path)
    with pytest.raises(lk.Error, match="Cannot write"):
        lk.Repository.create(repo.path / "manifest.json")
    with pytest.raises(lk.Error, match="no metric 'hamming'"):
        lk.Repository.create(tmp_path / "other", "hamming")
    with pytest.raises(lk.Error, match="no repository in"):
        lk.Repository.open(tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]
    assert len(lk.Repository.open(repo.path)) == 4


def test_the_revision_moves_only_when_the_rows_do(repo):
    revisions = [repo._origin.revision]
    for change in (lambda: repo.add(GOOD, Y), lambda: repo.relabel(0, 2), lambda: repo.remove(1)):
        change()
        revisions.append(repo._origin.revision)
    repo.relabel([0], [2])
    repo.remove([])
    repo.add({"conv": X[:0], "fc": X[:0, :2]}, [])
    with repo._transaction() as change:
        change.metadata.update(note="kept")
    assert len(set(revisions)) == 4
    assert lk.Repository.open(repo.path)._origin.revision == revisions[-1]


def test_many_small_appends_leave_few_shards(tmp_path):
    repo = lk.Repository.create(tmp_path)
    for index in range(100):
        repo.add({"x": [[index, 1]]}, [index])
    assert len(repo._snapshot.shards) <= 7
    assert repo.ids.tolist() == repo.labels.tolist() == list(range(100))


def test_previews_follow_their_rows(tmp_path):
    repo = lk.Repository.create(tmp_path)
    repo.add({"x": X}, Y)
    with repo._transaction() as change:
        change.append({"x": X}, Y, previews=[b"four", b"", b"six", b"seven"])
    repo.remove([4])
    assert lk.Repository.open(tmp_path)._previews([7, 0, 5, 6]) == [
        b"seven",
        b"",
        b"",
        b"six",
    ]


def test_pickles_as_its_path(repo):
    assert pickle.loads(pickle.dumps(repo)).ids.tolist() == [0, 1, 2, 3]


class AgainstAList(RuleBasedStateMachine):
    """Random changes to a repository, and to a dictionary from id to vector and label."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.repo = lk.Repository.create(Path(self.folder.name))
        self.rows, self.counter = {}, 0

    def teardown(self):
        self.folder.cleanup()

    def some_ids(self, data):
        return data.draw(st.lists(st.sampled_from(list(self.rows)), unique=True))

    @rule(count=st.integers(1, 40), seed=st.integers(0, 99))
    def add(self, count, seed):
        vectors = np.random.default_rng(seed).integers(0, 4, (count, 3)).astype(np.float32)
        self.repo.add({"x": vectors}, [seed] * count)
        self.rows |= {self.counter + i: (vector, seed) for i, vector in enumerate(vectors)}
        self.counter += count

    @precondition(lambda self: self.rows)
    @rule(data=st.data())
    def remove(self, data):
        ids = self.some_ids(data)
        self.repo.remove(ids)
        self.rows = {i: row for i, row in self.rows.items() if i not in ids}

    @precondition(lambda self: self.rows)
    @rule(data=st.data())
    def relabel(self, data):
        ids = self.some_ids(data)
        self.repo.relabel(ids, list(range(len(ids))))
        self.rows |= {i: (self.rows[i][0], label) for label, i in enumerate(ids)}

    @rule()
    def reopen(self):
        self.repo = lk.Repository.open(self.repo.path)
        self.repo.verify()

    @invariant()
    def searches_alike(self):
        assert self.repo.ids.tolist() == list(self.rows)
        if self.rows:
            vectors, labels = map(np.array, zip(*self.rows.values(), strict=True))
            queries, k = np.float32([[1, 2, 0], [3, 3, 1]]), min(len(vectors), 9)
            positions, distances = metrics.brute_force("braycurtis", queries, vectors, k)
            table = self.repo.search({"x": queries}, k)
            assert np.array_equal(table.ids[:, 0], np.array(list(self.rows))[positions])
            assert np.array_equal(table.labels[:, 0], labels[positions])
            assert np.array_equal(table.distances[:, 0], distances)


TestAgainstAList = AgainstAList.TestCase
TestAgainstAList.settings = settings(max_examples=20, stateful_step_count=15)
