"""The multi-label model of the benchmarks, and its data in three parts.

The model is a logistic regression on TF-IDF for each tag, and the rows have MiniLM's vectors.
NLU++'s folds 0 to 13 give 900 training texts and the held-out ones, and the other folds are scored.
GoEmotions has 10,000 training texts, 5,426 held-out ones and its test file.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline

from benchmarks.shared import datasets
from benchmarks.tasks import corpora
from benchmarks.tasks.corpora import Corpus

SETS = {"nlupp": "NLU++", "goemotions": "GoEmotions"}
GOEMOTIONS_ROWS = 10_000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def parts(name: str, folder: Path, seed: int) -> tuple[Corpus, Corpus, Corpus]:
    """Training, held-out and test data. No setting was chosen on the test data."""
    if name == "nlupp":
        train, heldout = corpora.nlupp(folder, range(14)).shuffled(seed, 900)
        return train, heldout, corpora.nlupp(folder, range(14, 20))
    train = corpora.goemotions(folder, "train")[range(GOEMOTIONS_ROWS)]
    train, heldout = (train + corpora.goemotions(folder, "dev")).shuffled(seed, GOEMOTIONS_ROWS)
    return train, heldout, corpora.goemotions(folder, "test")


def encoder(*every: Corpus) -> Callable[[Sequence[str]], np.ndarray]:
    """MiniLM as a function, with the vectors of these texts kept in the cache."""
    known: dict[str, np.ndarray] = {}
    for corpus in every:
        texts = sorted(set(corpus.texts))
        name = hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
        kept = datasets.cached(f"vectors/{name}", lambda x=texts: {"x": _minilm().encode(x)})
        known |= zip(texts, kept["x"], strict=True)

    def encoded(texts: Sequence[str]) -> np.ndarray:
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, _minilm().encode(new), strict=True))
        return np.array([known[text] for text in texts])

    return encoded


@cache
def _minilm() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(ENCODER, device="cpu")


def untrained(inverse_penalty: float = 10) -> Pipeline:
    """TF-IDF, and a logistic regression for each tag."""
    each = LogisticRegression(C=inverse_penalty, solver="liblinear")
    return make_pipeline(TfidfVectorizer(sublinear_tf=True), OneVsRestClassifier(each))
