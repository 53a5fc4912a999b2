"""Times the label audit and the search for duplicates on many rows, with the approximate search.

python -m benchmarks.scale.audit --data DATA --layers fc [--rows 200000 --exact-too]

The rows are shifted and mirrored Fashion-MNIST images, with a tenth of their labels flipped. The
times are CPU times, and the audit's includes making the search's index.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

import layerknn as lk
from benchmarks.quality.audit import FLIPPED, flip
from benchmarks.scale.data import augmented
from benchmarks.shared import datasets, markdown, training


def build(
    rows: int, layers: list[str], path: Path, folder: Path | None
) -> tuple[lk.Repository, np.ndarray]:
    """Shifted and mirrored Fashion-MNIST images in the CNN, and whose labels were flipped."""
    data = datasets.load("fashion", folder)
    model, repo, wrong = training.trained("cnn", data, 0), lk.Repository.create(path), []
    for seed, (images, truth) in enumerate(augmented(data, rows)):
        labels = flip(truth, len(data.class_names), FLIPPED, seed)
        repo.add(lk.capture(model, training.batches(images, size=64), layers), labels)
        wrong.append(labels != truth)
    return repo, np.concatenate(wrong)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    datasets.add_data_option(parser)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--layers", nargs="+", default=["pool2", "fc"])
    parser.add_argument("--exact-too", action="store_true", help="to see what is lost")
    given, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory(dir=datasets.CACHE) as scratch:
        repo, wrong = build(given.rows, given.layers, Path(scratch) / "run", given.data)
        print(f"{len(repo):,} rows of {repo._widths}\n")
        for approximate in [True, False][: 1 + given.exact_too]:
            times = [time.process_time()]
            frame = lk.audit_labels(repo, approximate=approximate).sort_values("id")
            times.append(time.process_time())
            found = lk.find_duplicates(repo, approximate=approximate)
            times.append(time.process_time())
            lk.audit_labels(repo, approximate=approximate)
            times.append(time.process_time())
            precision = f"{100 * average_precision_score(wrong, frame['suspicion']):.2f}"
            spent = [f"{seconds:.1f} s" for seconds in np.diff(times)]
            rows.append(["Approximate" if approximate else "Exact", precision, len(found), *spent])
    header = ["Search", "Average precision", "Duplicates", "Audit", "Finding duplicates"]
    print(markdown.table([*header, "The audit again"], rows))


if __name__ == "__main__":
    main()
