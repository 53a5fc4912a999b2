import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerknn as lk
from layerknn.core.classes import UNKNOWN, Classes

NAMED = Classes(3, ["credit card", "Loan", "other"])
NUMBERED = Classes.of([5, 1, 2], None)
WORDS = ["a", "A", "a b", "a_b", "0", "1", "01", "-2", "2.0", "unknown", "none of these", "LABEL_1"]


@pytest.mark.parametrize(
    ("classes", "label", "expected"),
    [
        (NAMED, " Credit-CARD ", 0),
        (NAMED, np.str_("loan"), 1),
        (NAMED, b"other", 2),
        (NAMED, 1.0, 1),
        (NAMED, "LABEL_2", 2),
        (NAMED, "(None of these)", UNKNOWN),
        (NAMED, "Unknown", UNKNOWN),
        (NAMED, -2, UNKNOWN),
        (NUMBERED, 1, 1),
        (NUMBERED, "5.0", 0),
        (NUMBERED, -2, UNKNOWN),
        (Classes.of([-2, 2], None), -2, 0),
        (Classes.of([False, True], None), "true", 1),
        (Classes.of(["b", "a"], ["bee", "ant"]), "a", 1),
        (Classes(2, ["a", "A"]), "A ", 1),
        (Classes(2, ["known", "unknown"]), "UNKNOWN", 1),
    ],
)
def test_a_label_finds_its_class(classes, label, expected):
    assert classes.parse(label) == expected
    assert classes.indices([label], 1).tolist() == [expected]


@pytest.mark.parametrize(
    ("classes", "label"),
    [
        *((NAMED, label) for label in ("credit", "", None, np.nan, 3, -1, 0.5, np.inf, [0])),
        (NUMBERED, 0),
        (Classes(2, ["1", "2"]), "0"),
        (Classes(2, ["a b", "a_b"]), "A B"),
        (Classes(3, ["crane", "owl", "crane"]), "crane"),
    ],
)
def test_a_label_that_names_no_one_class_is_refused(classes, label):
    assert classes.parse(label) is None
    with pytest.raises(lk.Error, match=r"is not one of|fits several"):
        classes.index(label)


def test_labels_may_be_mixed_or_one_hot():
    assert NAMED.indices(["LOAN", 2, UNKNOWN], 3).tolist() == [1, 2, UNKNOWN]
    assert NAMED.indices(np.eye(3)[[2, 0]], 2).tolist() == [2, 0]
    with pytest.raises(lk.Error, match="2 samples but 1 labels"):
        NAMED.indices(["loan"], 2)


@given(
    st.lists(st.sampled_from(WORDS), min_size=2, max_size=5, unique=True)
    | st.lists(st.integers(-1, 4), min_size=2, max_size=4, unique=True)
)
def test_what_is_written_for_a_class_reads_back(values):
    for classes in (Classes.of(values, None), Classes(len(values), list(map(str, values)))):
        for index in range(len(values)):
            assert classes.parse(classes.spelling(index)) == index
            assert classes.parse(classes.number(index)) == index
        assert len({classes.title(index) for index in range(len(values))}) == len(values)


def test_classes_that_share_a_name_are_told_apart():
    classes = Classes(3, ["crane", "owl", "crane"])
    assert [classes.title(index) for index in range(3)] == ["crane (0)", "owl", "crane (2)"]
    assert [classes.parse(classes.spelling(index)) for index in (0, 2, UNKNOWN)] == [0, 2, UNKNOWN]


def test_names_must_fit_the_model():
    with pytest.raises(lk.Error, match="3 classes, but class_names has 2"):
        Classes.named(3, ["a", "b"])
    with pytest.raises(lk.Error, match="in the order"):
        Classes.of(["a", "b"], ["b", "a"])
