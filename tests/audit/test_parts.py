"""The label audit and `evaluate`, for several tags and for entities."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import roc_auc_score

import layerknn as lk
from layerknn.cli import main
from tests import toy_tasks

SPOILT = 12


def letters(texts):
    """An encoder under which no made-up word passes for a name."""
    return (
        HashingVectorizer(analyzer="char", ngram_range=(2, 3), n_features=128)
        .transform(texts)
        .toarray()
    )


@pytest.fixture
def tagged(tmp_path):
    """The first texts have lost their tags, or have all where they had none."""
    texts, labels = toy_tasks.tickets(400)
    spoilt = [[] if own else list(toy_tasks.TAGS) for own in labels[:SPOILT]] + labels[SPOILT:]
    model, names = toy_tasks.tag_model(texts, spoilt), list(toy_tasks.TAGS)
    how = {"class_names": names, "encoder": toy_tasks.bag}
    return lk.Monitor.build(model, (texts, spoilt), tmp_path / "tags", **how), labels


@pytest.fixture
def named(tmp_path):
    """The first texts that have entities have lost them."""
    texts, labels = toy_tasks.sentences(300)
    lost = [row for row, own in enumerate(labels) if own][:SPOILT]
    spoilt = [[] if row in lost else own for row, own in enumerate(labels)]
    data, path = (texts, spoilt), tmp_path / "entities"
    monitor = lk.Monitor.build(toy_tasks.find_names, data, path, encoder=letters)
    return monitor, {row: labels[row] for row in lost}


def test_wrong_tags_come_first_and_their_suggestions_can_be_applied(tagged):
    monitor, labels = tagged
    repository = monitor.repository
    first = lk.audit_labels(repository).head(SPOILT)
    found = first[first["id"] < SPOILT]
    assert len(found) >= 9
    right = [x == labels[row] for row, x in zip(found["id"], found["suggested_label"], strict=True)]
    assert np.mean(right) > 0.6
    repository.relabel(found["id"], found["suggested_label"])
    again = lk.audit_labels(repository).set_index("id").loc[found["id"]]
    assert again["label"].tolist() == found["suggested_label"].tolist()
    assert again["suspicion"].max() < found["suspicion"].min()


def test_forgotten_entities_come_first_with_their_places(named):
    monitor, lost = named
    first = lk.audit_labels(monitor.repository).head(SPOILT)
    found = first[first["text_id"].astype(int).isin(lost)]
    assert len(found) >= 9
    assert set(found["label"]) == {"O"}
    places = zip(found["text_id"], found["start"], found["end"], strict=True)
    assert all(any(a <= x and y <= b for a, b, _ in lost[int(row)]) for row, x, y in places)
    assert "O" not in set(found["suggested_label"])


@pytest.mark.parametrize("run", ["tagged", "named"])
def test_the_audits_file_can_be_edited_and_applied(run, request, tmp_path):
    folder, file = str(request.getfixturevalue(run)[0].repository.path), str(tmp_path / "a.csv")
    assert CliRunner().invoke(main, ["audit", folder, "--out", file]).exit_code == 0
    table = pd.read_csv(file, dtype=str, keep_default_na=False)
    table.loc[:2, "label"] = table["suggested_label"][:3]
    table.to_csv(file, index=False)
    assert (
        f"Changed 3 of the {len(table):,}"
        in CliRunner().invoke(main, ["relabel", folder, file]).output
    )


@pytest.mark.parametrize(("run", "draw"), [("tagged", "tickets"), ("named", "sentences")])
def test_evaluate_scores_whole_answers(run, draw, request):
    monitor, draw = request.getfixturevalue(run)[0], getattr(toy_tasks, draw)
    texts, labels = draw(300, seed=2)
    frame = monitor.fit(draw(300, seed=1)).evaluate((texts, labels))
    result = monitor.assess(texts)
    if run == "tagged":
        wrong = (result.prediction != toy_tasks.flags(labels)).any(axis=1)
    else:
        wrong = np.array([x != y for x, y in zip(result.prediction, labels, strict=True)])
    assert frame.attrs["errors"] == wrong.sum()
    assert frame["auroc"]["softmax"] == pytest.approx(roc_auc_score(wrong, 1 - result.confidence))
    ours = roc_auc_score(wrong, result.error_probability)
    assert frame["auroc"]["layerknn"] == pytest.approx(ours)
