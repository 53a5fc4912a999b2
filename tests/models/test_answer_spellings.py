"""A hosted model's answers are read through punctuation, markup and accents."""

import unicodedata

import numpy as np
import pytest

import layerknn as lk
from layerknn.core.classes import Classes
from layerknn.models import scores

NAMES = ["billing", "café", "C", "C#", "C++", "A", "A-", "si", "sí", "other (misc)", "5"]
CLASSES = Classes(len(NAMES), NAMES)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("billing", ["Billing.", "**billing**", '"billing"', "“Billing”.", "`billing`\n"]),
        ("billing", ["- billing", "## Billing", "<b>billing</b>", "\ufeffbilling!", "billing。"]),
        ("café", [unicodedata.normalize("NFD", "Café."), "cafe", "_CAFE_"]),
        ("C#", ["**C#**", "c#."]),
        ("C++", ["'C++'"]),
        ("A-", ["A-."]),
        ("sí", ["¡Sí!"]),
        ("si", ["Si."]),
        ("other (misc)", ["**Other (misc)**."]),
        ("5", ["5.", "[5]"]),
    ],
)
def test_an_answer_is_read_as_its_class(name, spellings):
    assert {NAMES[i] for i in scores.indices(np.array(spellings, object), CLASSES)} == {name}


@pytest.mark.parametrize(
    "answer", ["not billing", "billing, café", "A+", "-5", ".5", "sì", "...", "Unknown.", "", None]
)
def test_what_names_no_one_class_is_refused(answer):
    assert scores.index_of(answer, CLASSES) is None
    with pytest.raises(lk.Error, match="model's answer"):
        scores.indices(np.array(["billing", answer], object), CLASSES)


def test_the_scores_of_a_class_s_spellings_add_up():
    said = scores.parse([{"Billing": 0.3, "billing.": 0.3, "login": 0.4}], 1)
    found = scores.outputs(said, Classes(2, ["billing", "login"]), 2)
    np.testing.assert_allclose(found, [[0.6, 0.4]], rtol=1e-6)
