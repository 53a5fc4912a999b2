"""One table of the detector beside every baseline, and what each layer and source adds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core import checks, neighbours, progress
from layerknn.core.errors import ArgumentError
from layerknn.core.observation import Observation, concatenate
from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import SINGLE
from layerknn.detector.admission import Admission
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.evidence import Source
from layerknn.detector.evidence.views import Views
from layerknn.detector.logit import MOST_VALIDATED
from layerknn.detector.model import EvidenceModel, available_sources
from layerknn.evaluate import baselines
from layerknn.evaluate.baselines import LabelledPredictions
from layerknn.evaluate.metrics import METRICS, Ranking, bootstrap, interval
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

OURS = "layerknn"
ANSWER_ALONE = "answer alone"
ROWS_ALONE = "ridge + votes"
DEFAULT_RISK = 0.02
RESAMPLES = 500


def observe_and_evaluate(
    detector: Detector,
    observe: Callable[..., Iterable[Observation]],
    repository: Repository,
    search: SearchOptions,
    max_risk: float | None,
) -> pd.DataFrame:
    """`evaluate` for the blocks of `observe(labels=, evidence=, layers=)`, which it times."""
    if max_risk is not None:
        checks.proportion(max_risk, "max_risk")
    # What only a first search does is no cost of an input.
    repository._search(
        {x: repository._vectors(x, np.arange(len(repository))[:1]) for x in repository._widths},
        1,
        search,
        True,
    )
    classes = len(repository._classes.columns or ()) or detector._scorer.classes.count
    layers = baselines.wanted_layers(repository, classes) if _has_one_class(repository) else []
    with progress.recording() as seconds:
        observation = concatenate(list(observe(labels=True, evidence=True, layers=layers)))
    return evaluate(detector, observation, repository, max_risk, seconds)


def evaluate(
    detector: Detector,
    observation: Observation,
    repository: Repository,
    max_risk: float | None = None,
    seconds: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Scores the detector and the baselines on labelled data that it was not fitted on.

    Baselines that learn are cross-fitted on this data, in five folds.

    Args:
        observation: The inputs, with further evidence and their vectors at `wanted_layers`.
        repository: The one that was searched.
        max_risk: The risk for `coverage_at_risk`. By default the detector's budget, or else 2%.
        seconds: What each source of evidence took for these inputs.

    Returns:
        A row per score. Each of `METRICS` has a column, and the columns `METRIC_diff_low` and
        `METRIC_diff_high` hold a paired 95% bootstrap interval of the difference from softmax,
        from the answer alone for a model without confidences, or from the unfitted logits of the
        rows where there is no model. `attrs["against"]` says which.
        `attrs` has `samples`, `errors`, `max_risk`, `layers`, which `layer_signal` describes, and
        `sources`, which `contributions` does. Both are empty for labels with several parts.
    """
    if max_risk is None:
        max_risk = detector._policy.asked.max_risk or DEFAULT_RISK
    max_risk = checks.proportion(max_risk, "max_risk")
    admission = Admission.of(observation, detector._scorer.fitted_on)
    admission.require(admission.fresh)
    seconds = {
        name: x * admission.fresh.mean() for name, x in (seconds or {}).items() if len(observation)
    }
    observation = observation[admission.fresh]
    result = detector._assess(observation)
    wrong = result._answers.prediction != observation.truth
    if min(wrong.sum(), (~wrong).sum()) < 2:
        raise ArgumentError(
            "Comparing error detectors needs at least 2 wrong and 2 right predictions, but the "
            f"model makes {wrong.sum()} errors on these {len(wrong)} samples. Use more data."
        )
    facts: dict[str, Any] = {"against": "softmax", "layers": [], "sources": []}
    if _has_one_class(repository):
        scores, facts = _for_one_class(observation, result, repository, max_risk, seconds)
    else:
        scores = baselines.of_parts(result, wrong)
    scores[OURS] = result.error_probability, True
    rankings = {name: Ranking(doubt, wrong, claims) for name, (doubt, claims) in scores.items()}
    frame = compared(
        {name: ranking.metrics(max_risk) for name, ranking in rankings.items()},
        bootstrap(rankings, len(wrong), max_risk, RESAMPLES),
        facts["against"],
    )
    frame.attrs = {"samples": len(wrong), "errors": int(wrong.sum()), "max_risk": max_risk}
    frame.attrs.update(facts.items())
    return frame


def _has_one_class(repository: Repository) -> bool:
    return repository._classes.task == SINGLE


def _for_one_class(
    observation: Observation,
    result: Assessment,
    repository: Repository,
    max_risk: float,
    seconds: Mapping[str, float],
) -> tuple[dict[str, tuple[np.ndarray, bool]], dict[str, Any]]:
    """The baselines' scores, and the entries `against`, `layers` and `sources` of `attrs`."""
    has_model = observation.outputs.kind != NO_MODEL
    outputs = baselines.rival_outputs(observation.outputs, result.prediction)
    observation = replace(observation, outputs=outputs)
    folds = baselines.cross_validation(observation.wrong)
    trial = LabelledPredictions(observation.table, outputs, observation.truth, folds)
    scores = baselines.scores(trial, baselines.from_vectors(repository, observation))
    against = source = "softmax"
    if not has_model:
        against, source = ROWS_ALONE, "temperature scaling"
    elif np.ptp(outputs.confidence) < 1e-6:
        # The model gives only a class. All that is known beforehand is how often each is right.
        against, source = ANSWER_ALONE, "logits + class bias"
    if against != source:
        scores = {against: scores[source]} | {
            name: score for name, score in scores.items() if name not in baselines.OF_CONFIDENCE
        }
    return scores, {
        "against": against,
        "layers": layer_signal(trial),
        "sources": contributions(observation, repository._own_layers, max_risk, seconds, has_model),
    }


def compared(
    values: Mapping[str, np.ndarray], resampled: Mapping[str, np.ndarray], against: str = "softmax"
) -> pd.DataFrame:
    """Each score's metrics, followed by the intervals of their differences from `against`."""
    rows = [
        np.append(metrics, interval(resampled[name] - resampled[against]).T)
        for name, metrics in values.items()
    ]
    bounds = [f"{metric}_diff_{end}" for metric in METRICS for end in ("low", "high")]
    return pd.DataFrame(rows, pd.Index(list(values), name="score"), [*METRICS, *bounds])


def layer_signal(trial: LabelledPredictions) -> list[dict[str, Any]]:
    """What each `layer` knows about errors, from how many of its neighbours share the prediction.

    `auroc_alone` is of that count alone, with nearer neighbours counting more. `auroc_gain` is what
    a regression on the count and the model's confidence gains over one on the confidence alone.
    """
    agreeing = trial.table.labels == trial.outputs.prediction[:, None, None]
    weights = 1 / np.arange(1, trial.table.k + 1)
    support = agreeing @ weights / weights.sum()
    doubt = baselines.softmax(trial).clip(1e-300, 1 - 1e-15)
    log_odds = np.log(doubt / (1 - doubt))

    def auroc(*features: np.ndarray) -> float:
        return Ranking(baselines.regression(trial, np.column_stack(features)), trial.wrong).auroc()

    without = auroc(log_odds)
    return [
        {
            "layer": layer,
            "auroc_alone": Ranking(-share, trial.wrong).auroc(),
            "auroc_gain": auroc(log_odds, np.log((share + 0.05) / (1.05 - share))) - without,
        }
        for layer, share in zip(trial.table.layers, support.T, strict=True)
    ]


def contributions(
    observation: Observation,
    layers: Sequence[str],
    max_risk: float,
    seconds: Mapping[str, float],
    has_model: bool = True,
) -> list[dict[str, Any]]:
    """A record for the model alone, and one for each source that joins it in turn.

    Each is of a detector that is cross-validated on the inputs of known classes. A record has the
    `source`, `auroc`, `auroc_gain` over the record before, `coverage_at_risk`, and the
    `seconds_per_input` that the source took, where `seconds` has its total. `layers` are the
    model's own; the others are an encoder's. Without a model, the rows' logits come first.
    """
    known = observation.known
    sample = known[np.sort(np.random.default_rng(0).permutation(len(known))[:MOST_VALIDATED])]
    if min(sample.wrong.sum(), (~sample.wrong).sum()) < 2:
        return []
    records: list[dict[str, Any]] = []
    for names, part, kinds in _stages(sample, layers, has_model):
        doubt = EvidenceModel.fit_classes(part, kinds)[1]
        found = dict(zip(METRICS, Ranking(doubt, sample.wrong).metrics(max_risk), strict=True))
        timed = [seconds[name] for name in names if name in seconds]
        record = {
            "source": names[0],
            "auroc": float(found["auroc"]),
            "auroc_gain": float(found["auroc"] - records[-1]["auroc"]) if records else None,
            "coverage_at_risk": float(found["coverage_at_risk"]),
            "seconds_per_input": sum(timed) / len(observation) if timed else None,
        }
        records.append(record)
    return records


def _stages(
    observation: Observation, layers: Sequence[str], has_model: bool
) -> Iterator[tuple[list[str], Observation, list[type[Source]]]]:
    """What joins, the inputs with the layers so far, and the sources so far."""
    yield ["model"] if has_model else [ROWS_ALONE, "encoder"], observation, []
    kinds = [kind for kind in available_sources(observation) if kind is not Views]
    own = (
        replace(observation, table=neighbours.of_layers(observation.table, layers))
        if layers
        else observation
    )
    for count, kind in enumerate(kinds, 1):
        # Where the encoder's are the only layers, there are no neighbours without it.
        encoded = has_model and not layers and count == 1
        yield [*["encoder"] * encoded, kind.name], own, kinds[:count]
    if 0 < len(layers) < len(observation.table.layers):
        yield ["encoder"], observation, kinds
    if Views in available_sources(observation):
        yield [Views.name], observation, available_sources(observation)
