"""The detector's quality with a tenth of the repository: condensed, or drawn at random.

python -m benchmarks.scale.condense cnn:cifar10:0 cnn:fashion:0 --data DATA
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.scale import data as scale_data
from benchmarks.shared import captures, datasets, markdown, tables
from layerknn.core.neighbours import without_evidence

FRACTION = 0.1
DRAWS = 3


def compare(spec: str, data: Path | None) -> list[str]:
    """Error AUROC on the scoring part of the test set, and the cost of condensing."""
    whole = tables.searched(spec, data)
    repository, test = captures.repository(spec, data), captures.of_test_set(spec, data)
    rows = captures.parts(len(whole.labels))[1]
    queries = {layer: vectors[rows] for layer, vectors in test.items()}

    def auroc(table: lk.NeighborTable) -> float:
        return scale_data.error_auroc(table, whole.logits[rows], whole.labels[rows])

    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        condensed = repository.condense(Path(folder, "condensed"), FRACTION)
        seconds, drawn = time.process_time() - start, []
        for seed in range(DRAWS):
            kept = np.random.default_rng(seed).permutation(len(repository))[: len(condensed)]
            sample = lk.Repository.create(Path(folder, str(seed)))
            sample.add(
                {x: repository._vectors(x, kept) for x in queries},
                repository.labels[kept],
            )
            drawn.append(auroc(sample.search(queries)))
        full, small = auroc(without_evidence(whole.part(rows)[0])), auroc(condensed.search(queries))
    random = f"{np.mean(drawn):.2f} ({min(drawn):.2f} to {max(drawn):.2f})"
    title = tables.MODELS.get(spec.rpartition(":")[0], spec)
    return [title, f"{full:.2f}", f"{small:.2f}", random, f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="ARCHITECTURE:DATA:SEED")
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    header = ["Model", "All rows", "Condensed", "Random", "Condensing, CPU time"]
    print(markdown.table(header, [compare(spec, arguments.data) for spec in arguments.models]))


if __name__ == "__main__":
    main()
