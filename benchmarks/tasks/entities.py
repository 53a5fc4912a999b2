"""Entities in WNUT-17: the review load, and a month in which the test set's new entities arrive.

python -m benchmarks.tasks.entities --data DATA [--models small stock] [--month]

The rows are the words of the training file. The design was developed on that and the dev file.

The test file is halved into held-out and scored texts. For the month, the detector is fitted on 600
texts of the dev file, whose others fill eight days, and the test file fills the next sixteen.
"""

import argparse
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import layerknn as lk
from benchmarks.loop import month
from benchmarks.loop.stream import Day
from benchmarks.shared import datasets, markdown
from benchmarks.tasks import corpora, loads, taggers
from benchmarks.tasks.corpora import Corpus

MODELS = {"small": "MiniLM, fine-tuned", "stock": taggers.STOCK}
# Half of the test file is too few texts to prove the lower budgets.
BUDGETS, PROVED, MONTHLY = (0.1, 0.2, 0.3), 0.3, 0.2
HELD_OUT, USUAL_DAYS, NEW_DAYS = 600, 8, 16


def corpus(model: str, data: Path, split: str) -> Corpus:
    found = corpora.wnut(data, split)
    return found.retyped(taggers.STOCK_TYPES) if model == "stock" else found


@contextmanager
def built(model: str, data: Path) -> Iterator[lk.Monitor]:
    """A copy of the model's run, which only the first call builds."""
    train = corpus(model, data, "train")
    spec = taggers.STOCK if model == "stock" else str(taggers.small(train))
    kept = datasets.CACHE / "repositories" / f"wnut-{Path(spec).name}"
    try:
        lk.Repository.open(kept)
    except lk.Error:
        lk.Monitor.build(spec, train.pair, kept)
    with TemporaryDirectory() as folder:
        yield lk.Monitor.open(shutil.copytree(kept, Path(folder) / "run"), spec)


def split_loads(model: str, data: Path, seed: int) -> list[list[float]]:
    """A row for each budget. Half of the test file is held out, and the other half is scored."""
    test = corpus(model, data, "test")
    heldout, test = test.shuffled(seed, len(test) // 2)
    with built(model, data) as monitor:
        result = monitor.fit(heldout.pair, max_risk=PROVED, answer="corrected").assess(test.texts)
        return [loads.figures(monitor, result, test, budget) for budget in BUDGETS]


def live(model: str, data: Path, seed: int) -> list[Day]:
    """It is fitted on the dev file, whose rest comes first. People answer the whole queue."""
    heldout, usual = corpus(model, data, "dev").shuffled(seed, HELD_OUT)
    [new] = corpus(model, data, "test").shuffled(seed)
    phases, days = ((usual, USUAL_DAYS), (new, NEW_DAYS)), []
    with built(model, data) as monitor:
        monitor.fit(heldout.pair, max_risk=MONTHLY, answer="corrected")
        for today in (x[rows] for x, n in phases for rows in np.array_split(range(len(x)), n)):
            result, queue = monitor.assess(today.texts, record=True), monitor.queue()
            monitor.review(queue.index, today[queue["id"].tolist()].labels).learn()
            wrong = loads.are_wrong(result.answer, today)[result.accepted]
            days.append(Day(len(today), len(wrong), int(wrong.sum()), len(queue)))
    return days


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--month", action="store_true", help="live through the month instead")
    arguments, rows = parser.parse_args(given), []
    with warnings.catch_warnings(action="ignore"):
        for model in arguments.models:
            if arguments.month:
                runs = [live(model, arguments.data, seed) for seed in arguments.seeds]
                print(*runs, sep="\n", file=sys.stderr)
                rows.append([MODELS[model], *month.row(runs, MONTHLY)])
            else:
                found = [split_loads(model, arguments.data, seed) for seed in arguments.seeds]
                rows += [[MODELS[model], *loads.percent(x)] for x in zip(*found, strict=True)]
    print(markdown.table(["Model", *(month.HEADER[2:] if arguments.month else loads.HEADER)], rows))


if __name__ == "__main__":
    main()
