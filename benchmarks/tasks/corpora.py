"""Reads NLU++, GoEmotions and WNUT-17 from the folder of data sets."""

import gzip
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

WNUT_FILES = {
    "train": "wnut17train.conll",
    "dev": "emerging.dev.conll",
    "test": "emerging.test.annotated",
}
WNUT_TYPES = ("person", "location", "corporation", "group", "product", "creative-work")


@dataclass(frozen=True)
class Corpus:
    """Texts, each with a list of tags or of `(start, end, type)`."""

    texts: list[str]
    labels: list[list[Any]]
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        return type(self)([self.texts[x] for x in rows], [self.labels[x] for x in rows], self.names)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.texts + other.texts, self.labels + other.labels, self.names)

    @property
    def pair(self) -> tuple[list[str], list[list[Any]]]:
        return self.texts, self.labels

    @property
    def matrix(self) -> np.ndarray:
        """The tags as booleans, (texts, names)."""
        return np.array([[name in own for name in self.names] for own in self.labels])

    def shuffled(self, seed: int, *sizes: int) -> list[Self]:
        """Random parts of these sizes, and then the rest."""
        order = np.random.default_rng(seed).permutation(len(self))
        return [self[rows] for rows in np.split(order, np.cumsum(sizes))]

    def retyped(self, types: Mapping[str, str]) -> Self:
        labels = [[(start, end, types[x]) for start, end, x in own] for own in self.labels]
        return type(self)(self.texts, labels, tuple(dict.fromkeys(types.values())))


def nlupp(folder: Path, folds: Iterable[int] = range(20)) -> Corpus:
    """Some of the 20 folds of the banking requests, with their intents."""
    every = [json.loads((folder / f"nlupp-banking/fold{x}.json").read_bytes()) for x in range(20)]
    names = sorted({name for fold in every for row in fold for name in row.get("intents", ())})
    rows = [row for number in folds for row in every[number]]
    return Corpus([x["text"] for x in rows], [x.get("intents", []) for x in rows], names)


def goemotions(folder: Path, split: str) -> Corpus:
    """`train`, `dev` or `test`."""
    names = (folder / "goemotions/labels.txt").read_text("utf-8").split()
    with gzip.open(folder / f"goemotions/{split}.tsv.gz", "rt", encoding="utf-8") as file:
        rows = [line.split("\t") for line in file]
    labels = [[names[int(x)] for x in row[1].split(",")] for row in rows]
    return Corpus([row[0] for row in rows], labels, names)


def wnut(folder: Path, split: str) -> Corpus:
    """`train`, `dev` or `test`. A sentence's words are joined by spaces."""
    sentences: list[list[list[str]]] = [[]]
    for line in (folder / "wnut17" / WNUT_FILES[split]).read_text("utf-8").split("\n"):
        if line.strip():
            sentences[-1].append(line.split("\t"))
        elif sentences[-1]:
            sentences.append([])
    texts, labels = [], []
    for sentence in filter(None, sentences):
        spans: list[tuple[int, int, str]] = []
        start = 0
        for word, tag in sentence:
            if tag != "O":
                first = spans.pop()[0] if tag.startswith("I-") else start
                spans.append((first, start + len(word), tag[2:]))
            start += len(word) + 1
        texts.append(" ".join(word for word, _ in sentence))
        labels.append(spans)
    return Corpus(texts, labels, WNUT_TYPES)
