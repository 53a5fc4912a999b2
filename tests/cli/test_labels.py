import pytest

import layerknn as lk
from layerknn.core.classes import Classes
from layerknn.data import labels


def placed(*typed):
    return {label: f"a.csv, row {row}" for row, label in enumerate(typed, 2)}


def indices(typed, names):
    return list(labels.indices(placed(*typed), Classes(len(names or "abc"), names)).values())


@pytest.mark.parametrize(
    ("typed", "names", "expected"),
    [
        (["cat"], ["dog", "cat", "ant"], [1]),
        (["Card Lost", "positive"], ["POSITIVE", "card_lost"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["1", "2.0"], ["1", "2", "3"], [0, 1]),
        (["-1", "+1"], ["-1", "1"], [0, 1]),
        (["2", "00", "1.0", "LABEL_2"], None, [2, 0, 1, 2]),
    ],
)
def test_labels_find_their_classes(typed, names, expected):
    assert indices(typed, names) == expected


def test_indices_for_named_classes_are_announced():
    with pytest.warns(UserWarning, match="0 = no, 1 = yes"):
        assert indices(["1", "0"], ["no", "yes"]) == [1, 0]
    assert Classes(2, ["no", "yes"]).indices(["1", "no"], 2).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("typed", "names", "message"),
    [
        (["cat", "dgo"], ["ant", "cat", "dog"], '"dgo" is not one of.*"dog"'),
        (["cat", "1"], ["ant", "cat", "dog"], '"1" is a number among names'),
        (["1", "0"], ["1", "2", "3"], '"0" is not one of'),
        (["B", "A"], ["A-", "B"], '"A" is not one of'),
        (["owl", "crane"], ["crane", "owl", "crane"], "fits several classes"),
        (["1", "3"], None, "from 0 to 2.*class_names"),
        (["1", "cat"], None, "have no names"),
    ],
)
def test_a_label_is_never_renumbered(typed, names, message):
    with pytest.raises(lk.Error, match=f"a.csv, row 3: .*{message}"):
        indices(typed, names)


def test_a_model_without_names_gets_them_only_from_a_full_set_of_labels():
    assert labels.names_from(placed("10", "2"), 11) is None
    with pytest.warns(UserWarning, match="0 = Dog, 1 = cat"):
        assert labels.names_from(placed("cat", "Dog"), 2) == ["Dog", "cat"]
    with pytest.raises(lk.Error, match=r"3 classes without names.* 2 labels.*class_names"):
        labels.names_from(placed("cat", "dog"), 3)
