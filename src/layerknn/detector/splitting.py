"""Divides held-out data between fitting and calibration.

A proof gains more from a further sample than a fit does, so calibration gets most. A fit learns
mostly from hard inputs, which a tight budget never accepts, so where labels are scarce it gets
those too.
"""

import numpy as np
from scipy import special

from layerknn.core.observation import Observation
from layerknn.detector import absence
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.model import EvidenceModel
from layerknn.detector.scorer import LEAST_SAMPLES
from layerknn.detector.screen import MOST_DOUBT, Screen

# Three times the fewest samples that can prove a budget of 2%.
_WANTED = 350
# The numbers of labels for which a screen is worth a second model at every assessment.
_SCARCE = range(300, 2_001)


def fitted(seen: Observation, method: str, asked: Guarantees) -> Detector:
    """Fitted on one part of `seen` and calibrated on the other, or on all if nothing is `asked`.

    The caller warns of data that is not held out.
    """
    if not asked:
        absence.warn_of(absence.absent(seen), len(seen), seen.table._classes.names, sets=False)
        detector = Detector._fit(seen, method, vetted=True)
        return detector._with(asked=asked)
    order, count = np.random.default_rng(0).permutation(len(seen)), fitting_size(len(seen))
    screen, hard = None, np.empty(0, int)
    # Sets and miss rates are about every input, so their proofs can spare none.
    alone = not (asked.class_risk or asked.class_miss or asked.coverage)
    if method == "evidence" and alone and len(seen) in _SCARCE:
        fewer = min(count, max(100, len(seen) // 5))
        if screen := _screen(seen[order[:fewer]], asked, len(seen) - count):
            count, hard = fewer, order[fewer:][screen.rules_out(seen[order[fewer:]])]
    rows = np.append(order[:count], hard)
    detector = Detector._fit(seen[rows], method, usual=np.arange(len(rows)) < count, vetted=True)
    # The p-values take no part in a verdict, so they may compare with all the data.
    detector = detector._with(ood=detector._scorer.ood.referred_to(seen))
    detector = detector._calibrated(seen[np.sort(order[count:])], asked, vetted=True, screen=screen)
    return detector._with(calibrated_samples=len(seen) - len(rows))


def fitting_size(count: int) -> int:
    """A third of `count` samples, or a quarter where the proof would otherwise go short."""
    size = max(min(count - _WANTED, count // 3), -(-count // 4))
    return min(max(size, LEAST_SAMPLES), count)


def _screen(first: Observation, asked: Guarantees, samples: int) -> Screen | None:
    """One that was fitted on `first`, unless `samples` are likely to prove more than it allows."""
    screen = Screen(EvidenceModel.fit(first), asked.answer)
    doubt = screen.doubt(first)
    passing = doubt[doubt <= MOST_DOUBT]
    count = round(samples * len(passing) / len(first))
    # With errors to spare, the lowest budget that a warning suggests gets the same split again.
    errors = min(round(samples * passing.sum() / len(first)) + 2, count)
    return screen if special.bdtr(errors, count, asked.max_risk) > asked.level else None
