"""Fine-tunes MiniLM on Banking77 as the benchmarks do, and saves it for the command line.

    python -m examples.banking77_minilm --data DATA --out banking
    layerknn build banking/model DATA/banking77/train.csv --label-column category --out banking/run
    layerknn fit banking/run banking/heldout.csv --max-risk 0.03
    layerknn evaluate banking/run banking/test.csv
    layerknn assess banking/run banking/test.csv --out banking/verdicts.csv
    layerknn audit banking/run --out banking/suspects.csv

DATA/banking77 holds train.csv and test.csv, with the columns `text` and `category`. The script
halves the test questions into heldout.csv and test.csv. The model's folder brings its tokenizer and
class names, and the run remembers the label column. docs/benchmarks/quality.md has the results.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.shared import datasets, training


def save(model: Any, tokenizer: Any, data: datasets.Data, out: Path) -> None:
    """Writes the model's folder and the two tables."""
    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")
    categories = [data.class_names[label] for label in data.test_labels]
    questions = pd.DataFrame({"text": data.test_inputs, "category": categories})
    # The file is sorted by class.
    heldout = questions.sample(frac=0.5, random_state=0)
    heldout.to_csv(out / "heldout.csv", index_label="id")
    questions.drop(heldout.index).to_csv(out / "test.csv", index_label="id")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    datasets.add_data_option(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    data = datasets.load("banking77", arguments.data)
    save(training.trained("minilm", data, seed=0), training.tokenizer(), data, arguments.out)


if __name__ == "__main__":
    main()
