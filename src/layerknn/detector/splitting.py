"""Divides held-out data between fitting and calibration."""

import numpy as np
import scipy

from layerknn.core.observation import Observation
from layerknn.detector import leaks
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.model import EvidenceModel
from layerknn.detector.scorer import LEAST_SAMPLES, MOST_DOUBT, Screen

# Three times the fewest samples that can prove a budget of 2%.
_WANTED = 350
# The numbers of labels for which a screen is worth a second model at every assessment.
_SCARCE = range(300, 2_001)


def fitted(observation: Observation, method: str, asked: Guarantees) -> Detector:
    """Fits a detector on one part of the data and calibrates it on the other.

    A proof gains more from a further sample than a fit does, so calibration gets most. A fit learns
    mostly from hard inputs, which a tight budget never accepts, so where labels are scarce it gets
    those too. Without guarantees it gets all. The caller warns of data that is not held out.
    """
    if not asked:
        leaks.warn_if_classes_absent(observation, observation.table._classes)
        detector = Detector._fit(observation, method, vetted=True)
        return detector._with(asked=asked)
    order, count = (
        np.random.default_rng(0).permutation(len(observation)),
        fitting_size(len(observation)),
    )
    screen, hard = None, np.empty(0, int)
    # Sets and miss rates are about every input, so their proofs can spare none.
    alone = not (asked.class_risk or asked.class_miss or asked.coverage)
    if method == "evidence" and alone and len(observation) in _SCARCE:
        fewer = min(count, max(100, len(observation) // 5))
        if screen := _screen(observation[order[:fewer]], asked, len(observation) - count):
            count, hard = fewer, order[fewer:][screen.rules_out(observation[order[fewer:]])]
    rows = np.append(order[:count], hard)
    detector = Detector._fit(
        observation[rows], method, usual=np.arange(len(rows)) < count, vetted=True
    )
    # The p-values take no part in a verdict, so they may compare with all the data.
    detector = detector._with(ood=detector._scorer.ood.referred_to(observation))
    detector = detector._calibrated(
        observation[np.sort(order[count:])], asked, vetted=True, screen=screen
    )
    return detector._with(calibrated_samples=len(observation) - len(rows))


def fitting_size(count: int) -> int:
    """A third of `count` samples, or a quarter where the proof would otherwise go short."""
    size = max(min(count - _WANTED, count // 3), -(-count // 4))
    return min(max(size, LEAST_SAMPLES), count)


def _screen(first: Observation, asked: Guarantees, samples: int) -> Screen | None:
    """Fits a screen on `first`, unless `samples` are likely to prove more than it allows."""
    screen = Screen(EvidenceModel.fit(first), asked.answer)
    doubt = screen.doubt(first)
    passing = doubt[doubt <= MOST_DOUBT]
    count = round(samples * len(passing) / len(first))
    # With errors to spare, the lowest budget that a warning suggests gets the same split again.
    errors = min(round(samples * passing.sum() / len(first)) + 2, count)
    return screen if scipy.special.bdtr(errors, count, asked.max_risk) > asked.alpha else None
