"""A month in which logistic regression is retrained daily, and MAPIE sets its threshold.

A threshold can be proven only on random inputs, so a share of all inputs are spot checks. The
latest of those, at first the held-out data, calibrate it. They are scored out of fold, so that the
model in service can be trained on every label. Its penalty is chosen on the held-out data.

MAPIE's test is the fixed-sequence one, at 90% confidence. The share of spot checks and the number
that calibrate were set by eye.
"""

import warnings

import numpy as np
from mapie.risk_control import BinaryClassificationController
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.loop.stream import Day, Labelled, Stream

SPOT_CHECK = 0.1
# So many of the latest random inputs calibrate. More prove more, but are slower to show a change.
CALIBRATING = 500
FOLDS = 2
STRENGTHS = (3, 10, 30, 100)
CONFIDENCE_LEVEL = 0.9
# The strictest threshold accepts at least this share, or it has too few inputs to pass its test.
LEAST_SHARE = 0.15


def _trained(model: LogisticRegression, data: Labelled) -> LogisticRegression:
    """Goes on from yesterday's weights, unless there is a new class."""
    same = np.array_equal(getattr(model, "classes_", ()), np.unique(data.labels))
    return model.set_params(warm_start=same).fit(*data)


def _judged(model: LogisticRegression, data: Labelled) -> tuple[np.ndarray, np.ndarray]:
    """The model's confidence in each answer, and whether it is right."""
    shares = model.predict_proba(data.inputs)
    return shares.max(axis=1), model.classes_[shares.argmax(axis=1)] == data.labels


def _strength(stream: Stream) -> float:
    """The C with the best sum of the accuracy and the AUROC of the confidence."""

    def merit(strength: float) -> float:
        model = LogisticRegression(C=strength, max_iter=300).fit(*stream.train)
        confidence, right = _judged(model, stream.heldout)
        return right.mean() + roc_auc_score(right, confidence)

    return max(STRENGTHS, key=merit)


def _threshold(confidence: np.ndarray, right: np.ndarray, max_risk: float) -> float:
    """The lowest confidence whose precision MAPIE proves, or infinity.

    Thresholds are tested from a strict one on, until one fails. The first accepts half of what the
    model's confidence promises to be within the budget, which takes no label to know.
    """
    promised = np.cumsum(np.sort(1 - confidence) - max_risk) <= 0
    shares = np.arange(max(promised.mean() / 2, LEAST_SHARE), 1, 0.01)
    controller = BinaryClassificationController(
        lambda x: np.column_stack([1 - np.asarray(x), x]),
        "precision",
        1 - max_risk,
        CONFIDENCE_LEVEL,
        list_predict_params=np.quantile(confidence, (1 - shares).clip(0)),
        fwer_method="fixed_sequence",
    )
    found = controller.calibrate(confidence, right.astype(int)).best_predict_param
    return np.inf if found is None else float(np.min(found))


def live(stream: Stream, seed: int) -> list[Day]:
    """People answer what is below the threshold, and the spot checks."""
    random, days = np.random.default_rng(seed), []
    x, y = map(np.concatenate, zip(stream.train, stream.heldout, strict=True))
    centre = x.mean(axis=0)  # The solver needs fewer steps on centred vectors.
    x = x - centre
    drawn = np.arange(len(y)) >= len(stream.train.labels)
    with warnings.catch_warnings(action="ignore"):
        strength = _strength(stream)
        model, *others = (LogisticRegression(C=strength, max_iter=300) for _ in range(1 + FOLDS))
        for inputs, labels in stream.days:
            day = Labelled(inputs - centre, labels)
            latest, scored = np.flatnonzero(drawn)[-CALIBRATING:], []
            for fold, other in enumerate(others):
                rows = latest[latest % FOLDS == fold]
                _trained(other, Labelled(np.delete(x, rows, axis=0), np.delete(y, rows)))
                scored.append(_judged(other, Labelled(x[rows], y[rows])))
            confidence, right = map(np.concatenate, zip(*scored, strict=True))
            threshold = _threshold(confidence, right, stream.max_risk)

            confidence, right = _judged(_trained(model, Labelled(x, y)), day)
            accepted, checked = confidence >= threshold, random.random(len(right)) < SPOT_CHECK
            seen = checked | ~accepted
            x, y = np.vstack([x, day.inputs[seen]]), np.append(y, day.labels[seen])
            drawn = np.append(drawn, checked[seen])
            counts = accepted, accepted & ~right, seen
            days.append(Day(len(right), *(int(x.sum()) for x in counts)))
    return days
