import numpy as np
import pytest
from scipy import special

import layerknn as lk
from layerknn.core import outputs

LOGITS = np.random.default_rng(0).normal(size=(30, 5)) * 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (LOGITS, "logits"),
        (LOGITS.astype(np.float32), "logits"),
        (special.log_softmax(LOGITS, axis=1), "logits"),
        (special.softmax(LOGITS, axis=1), "probabilities"),
        (special.softmax(LOGITS, axis=1).tolist(), "probabilities"),
    ],
)
def test_every_form_gives_the_same_probabilities(values, kind):
    said = outputs.read(values, 30)
    assert said.kind == kind
    assert (said.prediction == LOGITS.argmax(1)).all()
    assert said.confidence == pytest.approx(special.softmax(LOGITS, axis=1).max(1), rel=1e-5)
    assert said.log_probabilities == pytest.approx(special.log_softmax(LOGITS, axis=1), abs=1e-5)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@pytest.mark.parametrize("transform", [np.asarray, special.expit])
def test_a_single_column_is_the_score_of_class_one(shape, transform):
    said = outputs.read(transform([-2.0, 0.0, 3.0]).reshape(shape), 3)
    assert said.prediction.tolist() == [0, 0, 1]
    assert said.confidence == pytest.approx(special.expit([2, 0, 3]))


def test_rounded_probabilities_keep_their_confidence():
    assert outputs.read([[0.33, 0.33, 0.33], [0.0, 0.0, 1.0]], 2).confidence.tolist() == [0.33, 1]


@pytest.mark.parametrize("values", [[[0.0, 1.0]], [[-np.inf, 2.0]], [[-1e9, 2.0]], [[0, 5000]]])
def test_impossible_classes_stay_finite(values):
    said = outputs.read(values, 1)
    assert np.isfinite(said.log_probabilities).all()
    assert said.logits is None or np.isfinite(said.logits).all()
    assert (said.prediction, said.confidence) == (1, 1)


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([[0, 1], [np.nan, 0]], "auto", "Sample 1 .* nan"),
        ([[0, np.inf], [0, 1]], "auto", "Sample 0 .* inf"),
        ([[0, 1]] * 3, "auto", "2 samples but the outputs have 3 rows"),
        (np.zeros((2, 2, 2)), "auto", r"shape \(2, 2, 2\)"),
        ([["a", "b"]] * 2, "auto", "logits or probabilities"),
        (None, "auto", "logits or probabilities"),
        ([[0.5, 0.5], [3, 1]], "probabilities", "sample 1"),
        ([[0, 1]] * 2, "softmax", "output_kind"),
    ],
)
def test_bad_outputs_are_refused(values, kind, message):
    with pytest.raises(lk.Error, match=message) as caught:
        outputs.read(values, 2, kind)
    assert isinstance(caught.value, ValueError)
