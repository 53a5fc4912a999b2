import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import layerknn as lk
from layerknn.audit import labels as audit


def clusters(sizes, seed=0):
    """Two layers in which every class is a cluster of its own, and the labels, sorted by class."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    layers = {
        name: 3 * rng.normal(size=(len(sizes), 16))[labels] + rng.normal(size=(len(labels), 16))
        for name in ("early", "late")
    }
    return layers, labels


def flipped(labels):
    """The labels with every tenth changed to a random other class."""
    noisy, classes = labels.copy(), labels.max() + 1
    noisy[::10] += np.random.default_rng(1).integers(1, classes, len(noisy[::10]))
    return noisy % classes


@pytest.fixture
def store(tmp_path):
    def store(layers, labels, ids=None):
        repo = lk.Repository.create(tmp_path / "run")
        repo.add(layers, labels, ids)
        return repo

    return store


@pytest.mark.parametrize("sizes", [[150, 150], [60] * 5, [20] * 40, [400, 40, 20]])
def test_flipped_labels_come_first_with_the_true_class_suggested(store, sizes):
    layers, truth = clusters(sizes)
    labels = flipped(truth)
    frame = lk.audit_labels(store(layers, labels))
    assert list(frame) == ["id", "label", "suggested_label", "suspicion", "flagged"]
    assert frame["suspicion"].is_monotonic_decreasing
    assert frame["suspicion"].between(0, 1).all()
    frame, wrong = frame.sort_values("id"), labels != truth
    np.testing.assert_array_equal(frame["label"], labels)
    np.testing.assert_array_equal(frame["suggested_label"], truth)
    assert average_precision_score(wrong, frame["suspicion"]) == pytest.approx(1)
    assert frame["flagged"][wrong].mean() > 0.9
    assert not frame["flagged"][~wrong].any()


@pytest.mark.parametrize("sizes", [[100] * 3, [500, 3, 2], [4, 4], [50]])
def test_nothing_is_flagged_in_clean_data_even_in_tiny_classes(store, sizes):
    frame = lk.audit_labels(store(*clusters(sizes)))
    assert not frame["flagged"].any()
    assert (frame["suggested_label"] == frame["label"]).all()


def test_a_single_wrong_label_is_flagged(store):
    layers, labels = clusters([200, 200])
    labels[7] = 1
    assert lk.audit_labels(store(layers, labels)).query("flagged")["id"].tolist() == [7]


def test_dead_and_random_layers_do_not_dilute_the_vote(store):
    layers, truth = clusters([100] * 3)
    noise = np.random.default_rng(2).normal(size=(3, 300, 16))
    layers |= {"dead": np.zeros((300, 4))} | {f"noise{n}": noise[n] for n in range(3)}
    frame = lk.audit_labels(store(layers, flipped(truth))).sort_values("id")
    assert (frame["flagged"] == (flipped(truth) != truth)).mean() > 0.99


def test_identical_rows_are_judged_by_their_copies(store):
    labels = np.zeros(80, int)
    labels[[0, 79]] = 1
    frame = lk.audit_labels(store({"fc": np.ones((80, 3))}, labels))
    assert sorted(frame.query("flagged")["id"]) == [0, 79]


def test_acting_on_the_audit_clears_it(store):
    layers, truth = clusters([50] * 3)
    repo = store(layers, flipped(truth), [f"row {149 - n}" for n in range(150)])
    found = lk.audit_labels(repo).query("flagged")
    assert len(found) == 15
    repo.remove(found["id"][:5])
    repo.relabel(found["id"][5:], found["suggested_label"][5:])
    after = lk.audit_labels(repo)
    assert sorted(after["id"]) == sorted(repo.ids)
    assert not after["flagged"].any()


def test_the_block_size_does_not_matter(store, monkeypatch):
    layers, truth = clusters([40] * 3)
    repo = store(layers, flipped(truth))
    whole = lk.audit_labels(repo)
    monkeypatch.setattr(audit, "_BLOCK", 17)
    monkeypatch.setattr(audit, "_KIND", "again")
    pd.testing.assert_frame_equal(lk.audit_labels(repo), whole)


def test_some_rows_can_be_audited_alone(store):
    layers, truth = clusters([100] * 3)
    frame = audit.audit_rows(store(layers, flipped(truth)), np.arange(95, 125), {})
    assert sorted(frame["id"]) == list(range(95, 125))
    assert sorted(frame["id"][:3]) == [100, 110, 120]


def test_memory_does_not_grow_with_rows_times_classes(store):
    layers, truth = clusters([3] * 1_500)
    repo = store({"fc": layers["late"]}, truth % 2)
    lk.audit_labels(repo)  # Imports and compiles what the audit needs.
    repo.relabel(repo.ids, 600 * truth)
    tracemalloc.start()
    frame = lk.audit_labels(repo)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (frame["suggested_label"] == frame["label"]).mean() > 0.95
    assert peak < 8 * 4_500 * 1_500 / 2


def test_two_rows_are_enough_and_one_is_refused(store):
    repo = store({"fc": np.eye(2)}, [0, 1])
    assert lk.audit_labels(repo)["suggested_label"].tolist() == [1, 0]
    repo.remove([0])
    with pytest.raises(lk.Error, match="has 1"):
        lk.audit_labels(repo)


def test_a_path_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(lk.Error, match=r"Repository\.open"):
        lk.audit_labels(tmp_path)


@pytest.mark.parametrize(("times", "jitter"), [(1, 0), (5, 0), (3, 0.05)])
def test_copies_do_not_hide_a_wrong_label_or_condemn_its_neighbours(store, times, jitter):
    layers, truth = clusters([100] * 4)
    labels = flipped(truth)
    rows = np.r_[np.arange(400), np.repeat(np.flatnonzero(labels != truth), times)]
    noise = jitter * np.random.default_rng(3).normal(size=(len(rows), 16))
    frame = lk.audit_labels(store({x: y[rows] + noise for x, y in layers.items()}, labels[rows]))
    flagged, wrong = frame.sort_values("id")["flagged"], (labels != truth)[rows]
    assert flagged[wrong].mean() > 0.9
    assert not flagged[~wrong].any()


def test_a_layer_that_has_learnt_the_wrong_labels_does_not_hide_them(store):
    layers, truth = clusters([100] * 4)
    labels = flipped(truth)
    layers["logits"] = 9 * np.eye(4)[labels] + np.random.default_rng(3).normal(size=(400, 4))
    frame = lk.audit_labels(store(layers, labels)).sort_values("id")
    assert average_precision_score(labels != truth, frame["suspicion"]) > 0.99


def test_rows_of_no_class_vouch_for_one_another(store):
    layers, labels = clusters([60, 60, 30])
    assert not lk.audit_labels(
        store(layers, np.where(labels == 2, lk.UNKNOWN, labels))
    ).flagged.any()


def test_the_audit_is_kept_until_the_labels_change(store, monkeypatch):
    layers, truth = clusters([50] * 3)
    repo = store(layers, flipped(truth))
    first = lk.audit_labels(repo)
    with monkeypatch.context() as patch:
        patch.setattr(audit, "_verdicts", lambda *_: pytest.fail("audited again"))
        pd.testing.assert_frame_equal(lk.audit_labels(lk.Repository.open(repo.path)), first)
        some = audit.audit_rows(repo, np.array([10, 11]), {})
        assert some["flagged"].tolist() == [True, False]
    repo.relabel(repo.ids, truth)
    assert not lk.audit_labels(repo)["flagged"].any()
