"""Finds the class scores among a model's outputs, and refuses a model that has none.

Those are the kinds of model that are no classifiers, and the refusal names the kind.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.models.networks.trace import Spot, TracedPass

MOST_CANDIDATES = 16
_SCORES = re.compile(r"logit|score|prob|pred|class", re.IGNORECASE)
_OTHERS = re.compile(r"aux|hidden|emb|feat|pool|latent|proj|recon|loss", re.IGNORECASE)
_NEEDED = "layerknn needs a classifier, with a score for each class."
# The share of samples with several likely classes that shows a multi-label head.
_SEVERAL = 0.2


def named(trace: TracedPass, output: str | int) -> str:
    """The output that the user means by a key, a position or the name of the layer giving it."""
    names, wanted = list(trace.outputs), str(output)
    heads = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if wanted not in names and re.fullmatch(r"-?[0-9]+", wanted):
        wanted = heads[int(wanted)] if -len(heads) <= int(wanted) < len(heads) else wanted
    if wanted not in names and (layer := trace.spots.get(wanted)):
        same = (name for name, spot in trace.outputs.items() if _same(spot, layer))
        wanted = next(same, wanted)
    if wanted not in _usable(trace):
        raise ArgumentError(
            "The model has no floating-point output with one row per sample for ",
            Option("output", str(output)),
            f". It returns {listed(trace, names)}.",
        )
    return wanted


def ranked(
    trace: TracedPass, inputs: Collection[tuple[int, ...]], classes: int | None
) -> list[str]:
    """The outputs that could be the scores, the likeliest first, by their names and shapes.

    `inputs` are the shapes of one sample's inputs. If no output is a vector, it is the first.
    """
    usable = _usable(trace)
    if not usable:
        raise ArgumentError(
            "The model must return floating-point scores with one row per sample, such as "
            "logits. Leave out any final argmax or loss."
        )
    spots = {name: trace.outputs[name] for name in usable}
    vectors = [name for name in usable if spots[name].is_vector or name == "logits"]

    def doubts(name: str) -> tuple[bool, ...]:
        spot = spots[name]
        return (
            name != "logits",
            classes not in (None, max(spot.size, 2)),
            bool(_OTHERS.search(name)) and len({s.lineage.weighted for s in spots.values()}) > 1,
            not _SCORES.search(name),
            _feeds_a_head(
                spot, [s for s in spots.values() if s.is_vector and s.shape not in inputs]
            ),
            spot.shape in inputs,
            spot.lineage.ending == "activation",
            # An auxiliary head has the main one's shape, and branches off earlier.
            any(spots[x].shape == spot.shape and depth(spots[x]) > depth(spot) for x in vectors),
        )

    return sorted(vectors, key=doubts)[:MOST_CANDIDATES] or usable[:1]


def rivals(trace: TracedPass, names: list[str]) -> list[str]:
    """Those of the `ranked` outputs that only labels can tell from the first."""
    best = trace.outputs[names[0]]
    if names[0] == "logits":
        return []
    # The probabilities beside the logits say the same.
    return [x for x in names[1:] if trace.outputs[x].lineage.weighted != best.lineage.weighted]


def plausible(trace: TracedPass, best: str, other: str) -> bool:
    """Whether nothing but its place speaks against the output `other`, and for `best`."""
    ours, theirs = trace.outputs[best], trace.outputs[other]
    return not (
        bool(_OTHERS.search(other)) > bool(_OTHERS.search(best))
        or bool(_SCORES.search(other)) < bool(_SCORES.search(best))
        or _feeds_a_head(theirs, [ours])
        or theirs.lineage.ending == "activation" != ours.lineage.ending
        or (theirs.shape == ours.shape and depth(theirs) < depth(ours))
    )


def looks_like_features(name: str, spot: Spot) -> bool:
    """Whether an output's name or last operation is that of a hidden layer."""
    by_name = _OTHERS.search(name) and not _SCORES.search(name)
    return bool(by_name) or spot.lineage.ending == "activation"


def depth(spot: Spot) -> int:
    """The number of multiplications by weights before it."""
    return spot.lineage.weighted.bit_count()


def listed(trace: TracedPass, names: Collection[str]) -> str:
    """Some outputs with one sample's shapes, for a message."""
    if list(names) == [""]:
        return "a single tensor"
    shapes = {x: trace.outputs[x].shape for x in names if trace.outputs[x].batch_axis is not None}
    shown = [f"{some([name])} of shape {shape or (1,)}" for name, shape in shapes.items()]
    return ", ".join(shown[:8]) or "none"


def _usable(trace: TracedPass) -> list[str]:
    return [name for name, spot in trace.outputs.items() if spot.batch_axis is not None]


def _feeds_a_head(spot: Spot, others: Collection[Spot]) -> bool:
    return any(
        spot.lineage.leads_to(x.lineage) and x.lineage.weights_since(spot.lineage) for x in others
    )


def _same(one: Spot, other: Spot) -> bool:
    return (one.lineage.steps, one.full_shape) == (other.lineage.steps, other.full_shape)


def check_model(task: str | None, scores: Spot, is_features: bool) -> None:
    """Goes by what the model declares, and by the shape of its `scores`."""
    if task == "regression":
        raise ArgumentError(
            f'This is a regression model: its config has problem_type="{task}". {_NEEDED} '
            'If it is one, set problem_type to "single_label_classification".'
        )
    if scores.is_vector and scores.size > checks.MAX_CLASSES:
        raise ArgumentError(
            f"The model has {scores.size:,} classes, and the limit is {checks.MAX_CLASSES:,}."
        )
    if scores.is_vector:
        return
    kinds = ["a token classifier or a segmentation model", "a model with no classification head"]
    likely, other = reversed(kinds) if is_features else kinds
    raise ArgumentError(
        f"The model returns an array of shape {scores.shape} per sample, not one score per class. "
        f"It looks like {likely}, or else {other}. {_NEEDED} Pass one, with its head. A token "
        "classifier that is not Hugging Face's can be wrapped in a function that returns spans."
    )


def check_labels(labels: Any, width: int) -> None:
    """Goes by a batch's labels, for a model with `width` outputs. Other faults are not ours."""
    if labels is None:
        return
    array = checks.as_array(labels, "the labels")
    if array.dtype.kind not in "biuf" or not array.size or array.ndim not in (1, 2):
        return
    rows = array.reshape(len(array), -1).astype(np.float64)
    totals = rows.sum(1)
    is_shares = rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(totals, 1, atol=0.02)
    if not is_shares and np.mean(np.nan_to_num(rows, posinf=0, neginf=0) % 1 > 0) > 0.5:
        raise ArgumentError(
            f"The labels are quantities such as {rows.flat[0]:g}, as in regression, and not class "
            f"indices. {_NEEDED}"
        )
    if width == rows.shape[1] == 1 and rows.max() > 1:
        raise ArgumentError(
            "The model has a single output, so labels must be class indices from 0 to 1, but they "
            f"include {rows.max():g}. It may be a regression model. {_NEEDED}"
        )


def check_scores(scores: Spot, values: np.ndarray) -> None:
    """Goes by the `values` of the scores for some samples."""
    independent = values.min() >= 0 and values.max() <= 1 and scores.lineage.ending == "sigmoid"
    share = np.mean((values > 0.5).sum(1) > 1)
    if independent and share > _SEVERAL:
        raise ArgumentError(
            "This looks like a multi-label model: it ends in a sigmoid for each class, and rates "
            f"several classes above 0.5 for {share:.0%} of the samples, but each has one "
            "label. If a sample can have several, build with ",
            Option("task", "multilabel"),
            ". If not, have the model return its logits.",
        )


def are_shares(scores: Spot, values: np.ndarray) -> bool:
    """Whether a multi-label network gives probabilities, by its last operation or its `values`."""
    if scores.lineage.ending == "softmax":
        raise ArgumentError(
            "The model ends in a softmax, so it gives each sample one class, and is no multi-label "
            "model. Give it one label for each sample, or have it return a logit for each label."
        )
    in_range = values.min() >= 0 and values.max() <= 1
    return bool(in_range and (scores.lineage.ending == "sigmoid" or np.ptp(values) > 0.5))
