"""Measures what a language model's recorded answers save on Banking77, beside BARGAIN and TRACER.

python -m benchmarks.labels.asking REPLIES [--seeds 10] [--peers] --data DATA

REPLIES is a CSV file with Banking77's test set in its order, and the model's answers in a column
`llm`. Each seed labels 1,000 of those texts and judges the others. layerknn has its default
settings, which were chosen on seeds under 200. `--peers` needs `bargain` and `tracer-llm`.

The peers are set to 95% agreement with the language model. BARGAIN's proxy is a logistic regression
on the same labels. TRACER chooses among its linear models only, since its others take minutes for
each seed.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from benchmarks.labels import regression
from benchmarks.quality.errors import Score
from benchmarks.shared import datasets, markdown

MAX_RISK, ALPHA, ROWS = 0.05, 0.1, 1_000


@dataclass(frozen=True)
class Texts:
    """Their vectors, true classes and recorded replies."""

    vectors: np.ndarray
    truth: np.ndarray
    replies: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Texts":
        return Texts(self.vectors[rows], self.truth[rows], self.replies[rows])


class Outcome(NamedTuple):
    """What was spent on setting up, and the shares of the later inputs."""

    first_labels: float
    first_calls: float
    asked: float
    reviewed: float
    wrong: float  # Of the answers that no person saw.
    least: float = np.nan  # What people would get at the best threshold in hindsight.


def ours(known: Texts, new: Texts, asks: bool, learns: bool) -> Outcome:
    said = {bytes(x): y for z in (known, new) for x, y in zip(z.vectors, z.replies, strict=True)}
    calls: list[bytes] = []

    def ask(vectors: np.ndarray) -> list[str]:
        calls.extend(map(bytes, vectors))
        return [said[bytes(x)] for x in vectors]

    with TemporaryDirectory() as folder:
        monitor = lk.Monitor.from_labelled(
            None,
            (known.vectors, known.truth),
            Path(folder) / "run",
            np.asarray,
            MAX_RISK,
            ask=ask if asks else None,
            previews=False,
        )
        first, labels = len(calls), len(known.truth)
        if learns:
            day, new = new[np.arange(ROWS)], new[np.arange(ROWS, len(new.truth))]
            truth = pd.Series(day.truth, monitor.assess(day.vectors, record=True).records)
            waiting = monitor.queue().index
            monitor.review(waiting, truth[waiting].to_numpy()).learn()
            first, labels = len(calls), labels + len(waiting)
        result = monitor.assess(new.vectors)
        answers = np.take(monitor.repository.class_names or [], result.answer)
    wrong, shares = answers != new.truth, (result.asked.mean(), result.needs_review.mean())
    least = Score(result.answer_error_probability, wrong).load(MAX_RISK) / 100
    return Outcome(labels, first, *shares, wrong[result.accepted].mean(), least)


def bargain(known: Texts, new: Texts) -> Outcome:
    """Its proxy is a logistic regression on the same labels, and its oracle the language model."""
    from BARGAIN import BARGAIN_A, Oracle, Proxy

    model = LogisticRegression(C=100, max_iter=500).fit(known.vectors, known.truth)
    answers, sureness = model.predict(new.vectors), model.predict_proba(new.vectors).max(axis=1)
    proxy, oracle = Proxy(verbose=False, max_workers=1), Oracle(verbose=False, max_workers=1)
    proxy.proxy_func = lambda row: (answers[row], sureness[row])
    oracle.oracle_func = lambda row, answer: (answer == new.replies[row], new.replies[row])
    cascade = BARGAIN_A(proxy, oracle, 1 - MAX_RISK, ALPHA, verbose=False)
    found, asked = cascade.process(list(range(len(answers))), return_oracle_usage=True)
    return Outcome(len(known.truth), 0, np.mean(asked), 0, np.mean(found != new.truth))


def tracer(known: Texts, new: Texts) -> Outcome:
    """It learns from the language model's answers for the same texts, and takes no labels."""
    from tracer.api import fit, load_router
    from tracer.config import FitConfig

    # Its networks and trees take minutes with so many classes, so only its linear models compete.
    slow = "mlp_1h", "mlp_2h", "dt", "rf", "et", "gbt", "xgb"
    config = FitConfig(1 - MAX_RISK, verbose=False, skip_candidates=slow)
    with TemporaryDirectory() as folder:
        traces, out = Path(folder) / "traces.jsonl", Path(folder) / "router"
        lines = ({"input": str(x), "teacher": y} for x, y in enumerate(known.replies.tolist()))
        traces.write_text("\n".join(map(json.dumps, lines)))
        local, answers = np.zeros(len(new.truth), bool), new.replies
        if fit(traces, out, known.vectors, config).manifest.selected_method:
            routed = load_router(out).predict_batch(new.vectors)
            local, answers = routed["handled"], routed["labels"]
    wrong = np.where(local, answers, new.replies) != new.truth
    return Outcome(0, len(known.truth), 1 - local.mean(), 0, wrong.mean())


Method = Callable[[Texts, Texts], Outcome]
OURS: dict[str, Method] = {
    "layerknn alone": partial(ours, asks=False, learns=False),
    "layerknn with `ask`": partial(ours, asks=True, learns=False),
    "alone, after one `learn`": partial(ours, asks=False, learns=True),
    "with `ask`, after one `learn`": partial(ours, asks=True, learns=True),
}
PEERS: dict[str, Method] = {"BARGAIN": bargain, "TRACER": tracer}


def read(replies: Path, folder: Path | None) -> Texts:
    table = pd.read_csv(replies, keep_default_na=False)
    vectors = regression.questions(folder)[0][: len(table)].astype(np.float32)
    return Texts(vectors, *(table[name].to_numpy(str) for name in ("category", "llm")))


def row(method: Method, texts: Texts, seeds: range) -> list[str]:
    outcomes = []
    for seed in seeds:
        known, new = np.split(np.random.default_rng(seed).permutation(len(texts.truth)), [ROWS])
        with warnings.catch_warnings(action="ignore"):
            outcomes.append(method(texts[known], texts[new]))
    mean, worst = Outcome(*np.mean(outcomes, axis=0)), Outcome(*np.max(outcomes, axis=0))
    asked = f"{mean.asked:.1%} (at most {worst.asked:.1%})"
    broken = f"{sum(x.wrong > MAX_RISK for x in outcomes)} of {len(seeds)}"
    first = f"{mean.first_labels:,.0f}", f"{mean.first_calls:,.0f}"
    least = "" if np.isnan(mean.least) else f"{mean.least:.1%}"
    return [*first, asked, f"{mean.reviewed:.1%}", least, f"{mean.wrong:.1%}", broken]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--peers", action="store_true", help="run those in place of layerknn")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    texts, methods = read(options.replies, options.data), PEERS if options.peers else OURS
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows = [[name, *row(x, texts, seeds)] for name, x in methods.items()]
    first = "Labels before", "Calls before"
    later = "Asked", "To people", "At the best threshold", "Wrong", "Seeds over 5%"
    print(markdown.table(["", *first, *later], rows))


if __name__ == "__main__":
    main()
