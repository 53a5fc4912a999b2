"""A detector in two stages: its own evidence, and then a second model's reply where that pays.

Which inputs are asked about follows from the fitted scorer alone. So the two stages are one fixed
rule, which a proof and the account treat like any other.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from layerknn.core.observation import UNASKED, Observation, were_asked
from layerknn.detector import estimates
from layerknn.detector.detector import Detector, fitting_size
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.lessons import Lessons
from layerknn.detector.policy import Policy
from layerknn.detector.reliability import Habits, Reliability, Replies
from layerknn.detector.scorer import Scorer

Ask = Callable[[np.ndarray], np.ndarray]
"""From a mask over some inputs to their replies, with `UNASKED` outside of it."""

# A fit asks about the inputs with at least this doubt, but about so many at least and at most.
_TELLING_DOUBT, _FEWEST, _MOST = 0.03, 100, 1_000
# After so many later answers a reply counts half. A second model may change from day to day.
_HALF_LIFE = 200
# So many new replies take the reliability half-way to where all of them put it.
_INERTIA = 20
# Habits take many more answers to find. A model that knows less than this has none worth keeping.
_HABITS_HALF_LIFE, _LEAST_KNOWING = 1_000, 0.05


def fit_and_calibrate(
    observation: Observation, method: str, asked: Guarantees, ask: Ask, name: str, stored: bool
) -> Detector:
    """Fits the scorer and the reliability of the second model `name`, and calibrates them as one.

    There is no screen, since the inputs that it would rule out are those that a reply can settle.
    Inputs that are `stored` as rows are one another's evidence already. So all of them also show
    the second model's habits, each left out of its own score.
    """
    asked.require_segments(observation.segment_names)
    order = np.random.default_rng(0).permutation(len(observation))
    fitting, proving = np.split(order, [fitting_size(len(order)) if asked else len(order)])
    first, proving = observation[fitting], np.sort(proving)
    detector = Detector._fit(first, method)
    scorer = detector._scorer

    def replies_to(rows: np.ndarray) -> np.ndarray:
        return ask(np.isin(np.arange(len(order)), rows))

    doubt = np.concatenate([x.error_probability for _, x in scorer.rated(first)])
    count = np.clip((doubt >= _TELLING_DOUBT).sum(), _FEWEST, _MOST)
    telling = fitting[np.argsort(-doubt)[:count]]
    tried = replace(observation, replies=replies_to(telling))[telling]
    tried = tried[were_asked(tried.reply_codes)]
    reliability, ones = Reliability.untried(name, scorer.forecasts), np.ones(len(tried))
    scorer = replace(scorer, reliability=reliability.taught(_replies(scorer, tried), ones, ones))
    # Which inputs are wanted depends on the forecast, and that on which get a reply.
    for worth in (None, asked):
        scorer = scorer.described(_imagined(scorer, first, worth))[0]
    scorer = _with_habits(scorer, tried)
    if not asked:
        return Detector(scorer, replace(detector._policy, asked=asked))
    # The p-values take no part in a verdict, so they may compare with all the data.
    scorer = replace(scorer, ood=scorer.ood.referred_to(observation))
    replies = replies_to(proving[scorer.wanted(observation[proving], asked)])
    data = replace(observation, replies=replies)[proving]
    if not stored:
        return Detector(scorer, detector._policy)._calibrated(data, asked)
    scorer = _with_habits(scorer, data)
    assert scorer.reliability is not None
    apart = replace(scorer, reliability=replace(scorer.reliability, counted=True))
    return Detector(scorer, detector._policy.proved(apart, data, asked))


def revised(
    scorer: Scorer, old: Policy, usual: Observation | None, lessons: Lessons | None, news: int
) -> tuple[Scorer, Policy]:
    """As `estimates.revised`, with what the `lessons`, of which `news` are new, say of replies.

    It calls no model. The `usual` inputs get replies such as the second model has lately given.
    """
    replied = lessons[were_asked(lessons.observation.reply_codes)] if lessons else None
    if usual is None or not (scorer.reliability or replied):
        return estimates.revised(scorer, old, usual, lessons)
    unaided = lessons and replace(lessons, observation=replace(lessons.observation, replies=None))
    alone, fallback = estimates.revised(scorer, old.unaided, usual, unaided)
    reliability = scorer.reliability or Reliability.untried("", {})
    knew = max(reliability.knows, _LEAST_KNOWING)
    if replied:
        new = (replied.ages < news).sum()
        counts = 0.5 ** (replied.ages / _HALF_LIFE)
        parts = _replies(alone, replied.observation), counts, replied.chances
        reliability = reliability.taught(*parts, step=new / (new + _INERTIA))
    # A model that has become worse may have other habits too.
    kept = 0.5 ** (news / _HABITS_HALF_LIFE) * min(reliability.knows / knew, 1)
    reliability = replace(reliability, forecasts=alone.forecasts)
    faded = replace(reliability, habits=reliability.habits.faded(kept))
    # Imagined replies follow no habits, so they are rated without.
    scorer = replace(alone, reliability=replace(reliability, habits=Habits.none()))
    scorer = scorer.described(_imagined(scorer, usual))[0]
    usual = _imagined(scorer, usual, old.asked)
    scorer, policy = estimates.revised(scorer, old, usual, lessons)
    policy, scorer = (
        policy.falling_back_on(fallback, scorer, usual),
        replace(scorer, reliability=faded),
    )
    if replied and new:
        scorer = _with_habits(scorer, replied.observation[replied.ages < news])
    return scorer, policy


def _replies(scorer: Scorer, observation: Observation) -> Replies:
    rated = replace(scorer, reliability=None).rated(observation)
    return Replies.joined([Replies.of(y, x.reply_codes, x.truth) for x, y in rated])


def _with_habits(scorer: Scorer, observation: Observation) -> Scorer:
    """`scorer` after it has counted these labelled replies."""
    assert scorer.reliability is not None
    habits, plain = scorer.reliability.habits, replace(scorer.reliability, habits=Habits.none())
    if plain.knows < _LEAST_KNOWING:
        return replace(scorer, reliability=plain)
    for block, rating in replace(scorer, reliability=plain).rated(observation):
        habits = habits.taught(block.reply_codes, block.truth, rating.shares[:, :-1])
    return replace(scorer, reliability=replace(plain, habits=habits))


def _imagined(scorer: Scorer, usual: Observation, asked: Guarantees | None = None) -> Observation:
    """These inputs with likely replies: to all of them, or to those that `asked` makes worth it."""
    assert scorer.reliability is not None
    random, imagined = np.random.default_rng(0), scorer.reliability.imagined
    rated = scorer.rated(replace(usual, replies=None))
    replies = np.concatenate([imagined(y, x.truth, random.random((len(x), 2))) for x, y in rated])
    if asked is not None:
        replies[~scorer.wanted(usual, asked)] = UNASKED
    return replace(usual, replies=replies)
