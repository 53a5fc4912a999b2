"""Several tags for each text: the review load, and budgets on missed tags beside MAPIE's.

python -m benchmarks.tasks.tags --data DATA

Each of the three commonest tags in turn gets a `class_miss` of 10%, with corrected answers. MAPIE
controls that tag's recall on all held-out data, and people see the texts to which its threshold
adds the tag. Neither budget limits other errors.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mapie.risk_control import BinaryClassificationController

import layerknn as lk
from benchmarks.shared import markdown
from benchmarks.tasks import loads, tagging
from benchmarks.tasks.corpora import Corpus

# The last one is also proved.
BUDGETS = {"nlupp": (0.1, 0.2), "goemotions": (0.3, 0.4)}
MISS, WATCHED = 0.1, 3
MISS_HEADER = (
    "Missed: model",
    "MAPIE",
    "layerknn",
    "Load: MAPIE",
    "layerknn",
    "Wrong: MAPIE",
    "layerknn",
)


def by_mapie(model: Any, heldout: Corpus, test: Corpus, tag: int) -> np.ndarray:
    """Which texts are accepted if people see those to which MAPIE's threshold adds the tag."""
    controller = BinaryClassificationController(
        lambda shares: np.column_stack([1 - shares, shares]),
        "recall",
        1 - MISS,
        list_predict_params=np.geomspace(0.5, 1e-4, 200),
        fwer_method="fixed_sequence",
    )
    controller.calibrate(model.predict_proba(heldout.texts)[:, tag], heldout.matrix[:, tag])
    shares = model.predict_proba(test.texts)[:, tag]
    return (shares > 0.5) | (shares < max(controller.valid_predict_params, default=0))


def measure(name: str, data: Path, seed: int) -> Iterator[tuple[Any, list[float]]]:
    """A row for each budget, and then for each of the commonest tags."""
    train, heldout, test = tagging.parts(name, data, seed)
    model = tagging.untrained().fit(train.texts, train.matrix)
    encoder = tagging.encoder(train + heldout, test)
    with TemporaryDirectory() as folder:
        monitor = lk.Monitor.build(
            model, train.pair, Path(folder) / "run", class_names=train.names, encoder=encoder
        )
        monitor.fit(heldout.pair, max_risk=BUDGETS[name][-1], answer="corrected")
        result = monitor.assess(test.texts)
        for budget in BUDGETS[name]:
            yield budget, loads.figures(monitor, result, test, budget)
        for tag in np.argsort(-(train + heldout).matrix.sum(axis=0))[:WATCHED].tolist():
            monitor.fit(heldout.pair, class_miss={train.names[tag]: MISS}, answer="corrected")
            result, members = monitor.assess(test.texts), test.matrix[:, tag]
            rules = [
                (result.prediction, np.ones(len(test), bool)),
                (result.prediction, by_mapie(model, heldout, test, tag)),
                (result.answer, result.accepted),
            ]
            missed = [(taken & ~answers[:, tag])[members].mean() for answers, taken in rules]
            load = [1 - taken.mean() for _, taken in rules[1:]]
            wrong = [loads.are_wrong(x, test)[y].sum() / max(y.sum(), 1) for x, y in rules[1:]]
            yield train.names[tag], [*missed, *load, *wrong]


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--sets", nargs="+", choices=tagging.SETS, default=list(tagging.SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    arguments, runs = parser.parse_args(given), defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for name in arguments.sets:
            for seed in arguments.seeds:
                for key, row in measure(name, arguments.data, seed):
                    runs[tagging.SETS[name], key].append(row)
    rows = [[*key, *loads.percent(found)] for key, found in runs.items()]
    of_budgets = [[name, *rest] for name, key, *rest in rows if isinstance(key, float)]
    print(markdown.table(["Data", *loads.HEADER], of_budgets), end="\n\n")
    print(markdown.table(["Data", "Tag", *MISS_HEADER], [x for x in rows if isinstance(x[1], str)]))


if __name__ == "__main__":
    main()
