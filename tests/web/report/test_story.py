import numpy as np
import pytest

import layerknn as lk
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.web import cards, pages


@pytest.mark.parametrize(
    ("votes", "prediction", "expected"),
    [
        ("444 449 994", 9, "a 4 until l1, then like a 9; 1 of 3 final neighbours disagrees"),
        ("888 888", 8, "an 8 at every layer; all 3 final neighbours agree"),
        ("112", 1, "a 1; 1 of 3 neighbours disagrees"),
        (
            "123456 111112",
            1,
            "no one class until l0, then like a 1; 1 of 6 final neighbours disagrees",
        ),
        ("11 11", 7, "a 1 at every layer; 2 of 2 final neighbours disagree"),
        (
            "1 2 1",
            1,
            "a 1 until l0, then like a 2 until l1, then like a 1; the final neighbour agrees",
        ),
        (
            "12 21 33 00 00",
            0,
            "a 1 at first, changes 3 times, and looks like “cat” from l3 on; "
            "all 2 final neighbours agree",
        ),
    ],
)
def test_the_sentence_follows_the_vote(votes, prediction, expected):
    labels = np.array([[list(map(int, layer)) for layer in votes.split()]])
    layers = tuple(f"l{at}" for at in range(labels.shape[1]))
    table = lk.NeighborTable(layers, labels, labels, np.zeros(labels.shape))
    found = cards.sentence(table, prediction, Classes(10, ["cat"]))
    assert found == f"Looks like {expected} with the model."


def test_the_diagnosis_blames_labels_only_when_many_are_suspect():
    assert "2 of 4. If this answer is wrong, check those" in cards.diagnosis(np.arange(4) < 2, "a")
    assert "1 of 9. If this answer is wrong, suspect the model" in cards.diagnosis(
        np.arange(9) < 1, "a"
    )
    assert cards.diagnosis(np.array([]), "a") == ""


def test_classes_that_share_a_name_are_told_apart():
    assert pages.vocabulary(Classes(3, ["crane", "owl", "crane"]))["classes"] == [
        "crane (0)",
        "owl",
        "crane (2)",
    ]


def test_numbered_layers_and_unknown_neighbours_are_named_in_words():
    labels = np.array([[[1], [1], [UNKNOWN]]])
    table = lk.NeighborTable(("1", "3", "5"), labels, labels, np.zeros(labels.shape))
    found = cards.sentence(table, 1, Classes(3, ["cat", "dog", "owl"]))
    assert found.startswith("Looks like “dog” until layer 3, then like “none of these”;")
