"""Checks the promises of status on simulated streams: false alarms, delays and intervals.

python -m benchmarks.shift.simulation [--streams 1000]
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from benchmarks.shared import markdown
from layerknn.detector.drift_reference import NO_CLASS, DriftReference, DriftSignals
from layerknn.detector.guarantees import Clause, Guarantees
from layerknn.journal import schema
from layerknn.journal.journal import Records
from layerknn.status import drift, rates
from layerknn.status.account import BudgetEvidence, Ledger, broken_segments, is_kept
from layerknn.status.changepoints import FALSE_ALARM_RATE
from layerknn.status.rates import Outcomes

LAYERS, CLASSES, CHECKS = 6, 10, 100
LIMIT = 0.05
ASKED = Guarantees(LIMIT)


def usual(random: np.random.Generator, size: int, repeated: float = 0.0) -> DriftSignals:
    """Signs with correlated layers, heavy tails and unequal classes.

    The share `repeated` are copies of one input, which differ only by rounding.
    """
    shares = 0.7 ** np.arange(CLASSES)
    prediction = random.choice(CLASSES, size, p=shares / shares.sum())
    steps = random.standard_t(5, (size, LAYERS + 2))
    copies = random.random(size) < repeated
    steps[copies], prediction[copies] = 0.3, 1
    logs = steps.cumsum(axis=1) / np.sqrt(np.arange(1, LAYERS + 3)) + 0.1 * prediction[:, None]
    logs += random.normal(0, 1e-6)
    distances = np.exp(0.2 * logs[:, :LAYERS]).astype(np.float32)
    p = np.ceil(special.ndtr(-logs[:, -2] / 1.3) * 500).clip(1) / 500
    others = (prediction[:, None] + np.arange(1, steps.shape[1])) % CLASSES
    nearby = np.column_stack([prediction, np.where(steps[:, 1:] > 1, others, NO_CLASS)])
    return DriftSignals(distances, nearby, prediction, special.expit(2 * logs[:, -1] - 4), p)


def in_stream(
    reference: DriftReference,
    signs: DriftSignals,
    edges: np.ndarray,
    checks: Iterable[int],
    alpha: float = FALSE_ALARM_RATE,
) -> list[drift.Drift | None]:
    """The finding under one reference, after each number of calls in `checks`."""
    stream = drift.Stream([reference], [False], np.zeros(len(signs), int), signs, edges)
    return [stream.drift(calls, alpha) for calls in checks]


def false_alarms(
    streams: int, reference: int, call: int, repeated: float = 0, batchwise: bool = False
) -> float:
    """The share of streams without drift that raise an alarm at any of their checks.

    `batchwise` tests each call by itself, as `status(inputs)` would.
    """
    random, edges, alarms = np.random.default_rng(0), np.arange(CHECKS + 1) * call, 0
    for _ in range(streams):
        known = DriftReference.of(usual(random, reference, repeated), CLASSES)
        signs = usual(random, edges[-1], repeated)
        if batchwise:
            calls = (known.count(signs[first : first + call]) for first in edges[:-1])
            alarms += any(drift.in_batch(known, counts, call) for counts in calls)
        else:
            alarms += any(in_stream(known, signs, edges, range(1, CHECKS + 1)))
    return alarms / streams


def evidence(
    random: np.random.Generator,
    risk: np.ndarray,
    chance: np.ndarray | float,
    call: int,
    segments: int = 1,
) -> BudgetEvidence:
    """Accepted answers under `ASKED` that are wrong by their `risk`, in calls of one size.

    All their spot checks are answered.
    """
    size, verdicts = len(risk), np.zeros(len(risk), schema.VERDICT)
    verdicts["number"], verdicts["call"] = np.arange(size) + 1, np.arange(size) // call * call + 1
    verdicts["detector"], verdicts["accepted"], verdicts["spot_rate"] = 1, True, chance
    verdicts["spot_check"] = random.random(size) < chance
    verdicts["segment"] = random.integers(segments, size=size) + 1
    labels = np.where(verdicts["spot_check"], random.random(size) < risk, schema.NO_LABEL)
    records = Records(verdicts, labels, np.zeros(size, bool))
    checks = records[records["spot_check"]]
    return BudgetEvidence(records, np.arange(size), verdicts["call"], checks, checks, {1: ASKED}, 0)


def ledger(found: BudgetEvidence) -> Ledger:
    """With the chance of a false alarm that `status` gives the overall budget."""
    return Ledger(Clause("max_risk", (), LIMIT), found, FALSE_ALARM_RATE / 2)


def false_verdicts(streams: int, daily: int = 500) -> tuple[float, float]:
    """How often an error rate just at the budget is ever called broken, and ever wrongly kept.

    A fifth of the inputs have all the errors, and five times the others' chance of a spot check.
    """
    random, size, broken, kept = np.random.default_rng(0), CHECKS * daily, 0, 0
    for _ in range(streams):
        doubtful = random.random(size) < 0.2
        wrong = random.random(size) < doubtful * 5 * LIMIT
        found = ledger(evidence(random, wrong, np.where(doubtful, 0.1, 0.02), daily))
        broken += bool(found.breaks)
        ends = (end for end in range(daily, size + 1, daily) if wrong[:end].mean() > LIMIT)
        kept += any(is_kept(found.promise(ASKED.alpha, 0, end)) for end in ends)
    return broken / streams, kept / streams


def false_segment_alerts(streams: int, segments: int, size: int = 40_000) -> float:
    """How often any segment is called broken at the end, when all are just at the budget."""
    random = np.random.default_rng(0)
    journals = (evidence(random, np.full(size, LIMIT), 0.5, 400, segments) for _ in range(streams))
    return sum(any(broken_segments(ASKED, x)) for x in journals) / streams


@dataclass(frozen=True)
class Case:
    """How errors arise and are reviewed.

    Attributes:
        chances: Of a spot check, in the first and in the second half of the inputs.
        hidden: The rate of further errors in each half, which the detector knows nothing of.
        skipped: The share of wrong answers that reviewers pass over.
        reviewed: Whether the doubtful inputs are reviewed too.
    """

    chances: tuple[float, float] = (0.04, 0.04)
    hidden: tuple[float, float] = (0.0, 0.0)
    skipped: float = 0.0
    reviewed: bool = False


CASES = {
    "Calibrated detector, 40 spot checks": Case((0.008, 0.008)),
    "Calibrated detector, 200 spot checks": Case(),
    "Calibrated detector, 1,000 spot checks": Case((0.2, 0.2)),
    "Doubtful inputs are reviewed too": Case(reviewed=True),
    "5% more errors than the detector expects": Case(hidden=(0.05, 0.05)),
    "The same, with doubtful inputs reviewed": Case(hidden=(0.05, 0.05), reviewed=True),
    "30% more errors in one half, and more spot checks there": Case((0.02, 0.1), (0, 0.3)),
    "Reviewers skip half of the errors": Case(skipped=0.5),
}


def intervals(case: Case, runs: int, size: int = 5_000) -> dict[str, float]:
    """How often the 95% interval covers the error rate, and its mean width.

    The same is given for Clopper and Pearson's interval of the answered spot checks alone.
    """
    random, found = np.random.default_rng(0), []
    chance, hidden = (np.repeat(x, size // 2) for x in (case.chances, case.hidden))
    # The risks have a mean of 0.1, and an AUROC of about 0.93, like those of a real detector.
    truth = 0.1 + 0.9 * hidden.mean()
    for _ in range(runs):
        risk = random.beta(0.15, 1.35, size)
        wrong = random.random(size) < risk + (1 - risk) * hidden
        spot, accepted = random.random(size) < chance, risk < 0.15
        answered = spot | ~accepted & case.reviewed
        answered &= ~wrong | (random.random(size) >= case.skipped)
        outcomes = Outcomes(risk, chance, spot, answered, wrong & answered)
        ours = rates.with_reviews(rates.estimate(outcomes, 1_000, False), outcomes, accepted, False)
        errors, labels = (wrong & spot & answered).sum(), (spot & answered).sum()
        low = stats.beta.ppf(0.025, errors, labels - errors + 1) if errors else 0
        high = stats.beta.ppf(0.975, errors + 1, labels - errors)
        found.append(
            [ours.low <= truth <= ours.high, ours.high - ours.low, low <= truth <= high, high - low]
        )
    names = "covered", "width", "plain_covered", "plain_width"
    return dict(zip(names, np.mean(found, axis=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1_000)
    streams, rows = parser.parse_args().streams, []
    for reference, call, repeated in [(200, 500, 0), (1_000, 50, 0), (500, 10, 0.3)]:
        case = reference, call, repeated
        shares = false_alarms(streams, *case), false_alarms(streams // 10, *case, batchwise=True)
        rows.append([f"{reference:,}", call, f"{repeated:.0%}", *(f"{x:.1%}" for x in shares)])
    header = "Calibration inputs", "Inputs a check", "Repeated", "Status", "A test of each batch"
    print(markdown.table(header, rows), end="\n\n")
    print(
        "Ever called broken: {:.1%}. Ever wrongly called kept: {:.1%}.\n".format(
            *false_verdicts(streams)
        )
    )
    for count in (1, 200):
        print(
            f"A false alert among {count} segments: {false_segment_alerts(streams, count):.1%}.\n"
        )
    rows = [
        [name, *(f"{x:.1%}" for x in intervals(case, streams).values())]
        for name, case in CASES.items()
    ]
    print(markdown.table(("Case", "Covered", "Width", "Spot checks alone: covered", "Width"), rows))


if __name__ == "__main__":
    main()
