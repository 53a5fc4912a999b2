"""Measures how much of a pool people label, beside uncertainty sampling under the same proof.

python -m benchmarks.labels.pool [--sets Banking77] [--size 5000] [--seeds 10] [--budgets 0.05]
    [--figure docs/images/labelling.svg] --data DATA

The data sets' own labels stand in for people's answers. layerknn has its default settings, which
were chosen on the seeds 100 to 105. The rival is a logistic regression that starts from random
labels and then asks for its smallest margins. It is given two things in hindsight: how far its
doubts are off, and the round after which it does best to stop, on average over the seeds.
"""

import argparse
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from benchmarks.labels.regression import SETS, Labelled
from benchmarks.shared import datasets, markdown
from layerknn.learning.pool import proof, strategy
from layerknn.learning.pool.rounds import ROUND

ALPHA = 0.1
# For vectors whose total variance is 1.
STRENGTHS = {"Banking77": 100, "CIFAR-10": 30}
NEW = 2_000
DRAWS_AT_ONCE = 20


def ours(pool: Labelled, new: Labelled, budget: float, seed: int) -> list[float]:
    """The percentages that people label, that are wrong, and of new inputs accepted wrongly."""
    names = [f"class {x}" for x in range(max(pool[1].max(), new[1].max()) + 1)]
    given = {"class_names": names, "encoder": np.asarray, "max_risk": budget, "seed": seed}
    with TemporaryDirectory() as folder:
        run = lk.Monitor.from_unlabelled(
            None, pool[0], Path(folder, "run"), previews=False, **given
        )
        while len(queue := run.queue()):
            run.review(queue.index, pool[1][queue["id"]]).learn()
        labels, result = run.labels(), run.assess(new[0])
    later = (result.answer != new[1])[result.accepted]
    shares = labels["by"] == "person", labels["label"] != pool[1], later
    return [100 * x.sum() / max(len(x), 1) for x in shares]


def proving(doubts: np.ndarray, wrong: np.ndarray, spare: int, seed: int) -> int:
    """How many more answers prove that at most `spare` of these guesses are wrong."""
    doubts = (doubts * wrong.sum() / doubts.sum()).clip(0, 1)
    needed = proof.needed(ALPHA, 1)
    plan = strategy.cheapest(doubts, len(doubts), spare, needed)
    rest = np.argsort(-doubts)[plan.picks :]
    if len(rest) <= spare:
        return plan.picks
    random = np.random.default_rng(seed)
    order, chances, stake = proof.draw(doubts[rest], len(rest), plan.boldness, random)
    found, none = wrong[rest][order], np.zeros(len(rest), bool)
    for count in range(DRAWS_AT_ONCE, len(rest), DRAWS_AT_ONCE):
        parts = chances, np.full(len(rest), stake), found, none, none
        if proof.Audit(*(x[:count] for x in parts)).evidence(spare + 1) >= needed:
            break
    return plan.picks + count


def rival(pool: Labelled, strength: float, budgets: Sequence[float], seed: int) -> np.ndarray:
    """The percentage that people label, by the last round of learning and the budget."""
    x, y = pool
    x = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0).sum())
    known, totals = np.arange(len(y)) < max(3 * (y.max() + 1), 60), []
    model = LogisticRegression(C=strength, max_iter=500, tol=1e-3)
    while known.mean() < 0.5:
        shares = model.fit(x[known], y[known]).predict_proba(x[~known])
        second, first = np.sort(shares)[:, -2:].T
        wrong = model.classes_[shares.argmax(axis=1)] != y[~known]
        spares = (math.floor(budget * len(y)) for budget in budgets)
        totals.append([known.sum() + proving(1 - first, wrong, x, seed) for x in spares])
        known[np.flatnonzero(~known)[np.argsort(first - second)[:ROUND]]] = True
    return 100 * np.array(totals) / len(y)


def draw(
    path: Path, budgets: Sequence[float], own: Sequence[float], other: Sequence[float]
) -> None:
    """People's work against the budget."""
    most = 10 * math.ceil(max(*own, *other) / 10)

    def place(budget: float, work: float) -> tuple[float, float]:
        return round(50 + 380 * budget / max(budgets), 1), round(200 - 180 * work / most, 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#444") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="460" height="245" fill="white"/>']
    for work in range(0, most + 1, 10):
        y = place(0, work)[1]
        parts += [f'<path d="M50 {y}H430" stroke="#ddd"/>', text(44, y + 4, f"{work}%", "end")]
    parts += [text(place(x, 0)[0], 216, f"{x:.0%}") for x in budgets]
    parts += [text(240, 236, "Wrong labels at most"), text(8, 11, "People label", "start")]
    lines = ("Logistic regression", other, "#b45309", 38), ("layerknn", own, "#1d4ed8", 54)
    for name, works, colour, y in lines:
        points = [place(*pair) for pair in zip(budgets, works, strict=True)]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points]
        parts.append(text(430, y, name, "end", colour))
    opening = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 460 245" width="460"'
    body = "\n".join(parts)
    path.write_text(f'<svg {opening} font-family="sans-serif" font-size="12">\n{body}\n</svg>\n')


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=list(SETS))
    parser.add_argument("--size", type=int, default=5_000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.05])
    parser.add_argument("--figure", type=Path, help="Draw the last set's results here.")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    rows = []
    for name in options.sets:
        vectors, truth = SETS[name](options.data)
        vectors, mine, theirs = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [], []
        for seed in range(options.seeds):
            order = np.random.default_rng(seed).permutation(len(truth))[: options.size + NEW]
            pool, new = ((vectors[x], truth[x]) for x in np.split(order, [options.size]))
            with warnings.catch_warnings(action="ignore"):
                mine.append([ours(pool, new, budget, seed) for budget in options.budgets])
                theirs.append(rival(pool, STRENGTHS[name], options.budgets, seed))
        own, other = np.array(mine), np.mean(theirs, axis=0).min(axis=0)
        for place, budget in enumerate(options.budgets):
            work, wrong, later = own[:, place].T
            spans = (
                f"{x.mean():.1f} ({x.min():.1f} to {x.max():.1f})" for x in (work, wrong, later)
            )
            kept = f"{(wrong <= 100 * budget).sum()} of {options.seeds}"
            rows.append([name, f"{budget:.0%}", f"{other[place]:.1f}", *spans, kept])
    header = ["Data", "Budget", "People label: regression", "layerknn", "Wrong labels"]
    print(markdown.table([*header, "Wrong among new accepted", "Budget kept"], rows))
    if options.figure:
        draw(options.figure, options.budgets, own[:, :, 0].mean(axis=0).tolist(), other.tolist())


if __name__ == "__main__":
    main()
