"""The memory that it takes to build a run of a million words.

python -m benchmarks.tasks.words --data DATA

The model is an untrained BERT of one layer, with the usual 768 values for each word.
"""

import argparse
import resource
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import BertConfig, BertForTokenClassification

import layerknn as lk
from benchmarks.shared import memory, training
from benchmarks.tasks import corpora
from layerknn.core.parts import tag_names

WORDS_IN_A_TEXT = 24


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--words", type=int, default=1_000_000, help="about how many")
    arguments = parser.parse_args(given)
    train = corpora.wnut(arguments.data, "train")
    texts = train[(row % len(train) for row in range(arguments.words // WORDS_IN_A_TEXT))]
    tags = dict(enumerate(tag_names(train.names)))
    config = BertConfig(num_hidden_layers=1, intermediate_size=16, id2label=tags)
    model = BertForTokenClassification(config).eval(), training.tokenizer()
    with TemporaryDirectory() as folder, memory.reported("Building"):
        repository = lk.Monitor.build(model, texts.pair, Path(folder) / "run").repository
        print(f"{len(repository):,} words of {sum(repository._widths.values())} values")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"With mapped files: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
