"""Plants errors in tags and in entities, and has the label audit and cleanlab look for them.

python -m benchmarks.tasks.audit --data DATA

A tenth of the texts lose, gain or swap a tag, or have an entity removed, retyped or lengthened.
cleanlab gets cross-validated logistic regressions on the same vectors, and for tags also on TF-IDF,
with its best model and score in hindsight. The data sets' own errors count against both.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from cleanlab.multilabel_classification import rank as tag_rank
from cleanlab.token_classification import rank as word_rank
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler

import layerknn as lk
from benchmarks.shared import markdown
from benchmarks.tasks import corpora, taggers, tagging
from benchmarks.tasks.corpora import Corpus

SPOILT, FOLDS = 0.1, 5
Doubts = Iterator[tuple[str, np.ndarray]]


def with_wrong_tags(corpus: Corpus, random: np.random.Generator, evenly: bool) -> Corpus:
    """A tenth of the texts lose a tag, gain one, or both. Unless `evenly`, common ones more so."""
    labels, usual = [list(x) for x in corpus.labels], corpus.matrix.mean(axis=0)
    for row in random.permutation(len(corpus))[: round(SPOILT * len(corpus))]:
        own = labels[row]
        chances = (1 if evenly else usual) * ~np.isin(corpus.names, own)
        kind = random.choice(["lose", "gain", "both"]) if own else "gain"
        if kind != "gain":
            own.pop(random.integers(len(own)))
        if kind != "lose":
            own.append(str(random.choice(corpus.names, p=chances / chances.sum())))
    return replace(corpus, labels=labels)


def with_wrong_spans(corpus: Corpus, random: np.random.Generator) -> Corpus:
    """In a tenth of the texts, an entity is forgotten, has another type, or takes the next word."""
    labels = [list(x) for x in corpus.labels]
    named = [row for row, own in enumerate(labels) if own]
    for row in random.permutation(named)[: round(SPOILT * len(corpus))]:
        own, text, kind = labels[row], corpus.texts[row], random.integers(3)
        start, end, name = own.pop(random.integers(len(own)))
        if kind == 1 and end < len(text) and all(x[0] != end + 1 for x in own):
            own.append((start, f"{text} ".index(" ", end + 1), name))
        elif kind:
            own.append((start, end, str(random.choice([x for x in corpus.names if x != name]))))
    return replace(corpus, labels=labels)


def of_tags(corpus: Corpus, folder: Path) -> Doubts:
    """Each method's doubt of each text. cleanlab has regressions on TF-IDF or the same vectors."""
    model, encoder = tagging.untrained().fit(corpus.texts, corpus.matrix), tagging.encoder(corpus)
    run = lk.Monitor.build(model, corpus.pair, folder, class_names=corpus.names, encoder=encoder)
    yield "layerknn", lk.audit_labels(run.repository).sort_values("id")["suspicion"].to_numpy()
    given = [np.flatnonzero(row).tolist() for row in corpus.matrix]
    folds, vectors = KFold(FOLDS, shuffle=True, random_state=0), encoder(corpus.texts)
    rivals = [(tagging.untrained(x), corpus.texts) for x in (3, 30)]
    rivals += [(OneVsRestClassifier(LogisticRegression(C=x)), vectors) for x in (3, 30)]
    for rival, inputs in rivals:
        shares = cross_val_predict(rival, inputs, corpus.matrix, cv=folds, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            yield "cleanlab", 1 - tag_rank.get_label_quality_scores(given, shares, method=method)


def of_spans(corpus: Corpus, model: str, folder: Path) -> Doubts:
    """cleanlab has a cross-validated logistic regression on the same words' vectors."""
    repository = lk.Monitor.build(model, corpus.pair, folder).repository
    audit = lk.audit_labels(repository).set_index("id").loc[repository.ids]
    texts = audit["text_id"].astype(int).to_numpy()
    yield "layerknn", audit["suspicion"].groupby(texts).max().to_numpy()
    rows, starts = np.arange(len(repository)), np.flatnonzero(np.diff(texts)) + 1
    vectors = np.hstack([repository._vectors(layer, rows) for layer in repository.layers])
    vectors = StandardScaler().fit_transform(vectors)
    tags = np.unique(repository.labels, return_inverse=True)[1]
    for penalty in (0.001, 0.01, 0.1):
        head, folds = LogisticRegression(C=penalty, max_iter=100), GroupKFold(FOLDS)
        shares = cross_val_predict(
            head, vectors, tags, groups=texts, cv=folds, method="predict_proba"
        )
        given, shares = [x.tolist() for x in np.split(tags, starts)], np.split(shares, starts)
        for method in ("self_confidence", "normalized_margin"):
            scores = word_rank.get_label_quality_scores(given, shares, token_score_method=method)
            yield "cleanlab", 1 - scores[0]


def precisions(clean: Corpus, spoilt: Corpus, doubts: Doubts) -> list[float]:
    """Our average precision, and that of cleanlab's best setting in hindsight, in percent."""
    wrong = [set(x) != set(y) for x, y in zip(clean.labels, spoilt.labels, strict=True)]
    ours, *others = (100 * average_precision_score(wrong, x) for _, x in doubts)
    return [ours, max(others)]


def measure(name: str, data: Path, seed: int, development: bool = False) -> list[float]:
    random = np.random.default_rng(seed)
    with TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder, split = Path(scratch) / "run", "dev" if development else "test"
        if name == "wnut":
            clean = corpora.wnut(data, split)
            spoilt = with_wrong_spans(clean, random)
            model = str(taggers.small(corpora.wnut(data, "train")))
            return precisions(clean, spoilt, of_spans(spoilt, model, folder))
        clean = corpora.nlupp(data, range(14 if development else 20))
        clean = corpora.goemotions(data, split) if name == "goemotions" else clean
        spoilt = with_wrong_tags(clean, random, evenly=name == "nlupp-evenly")
        return precisions(clean, spoilt, of_tags(spoilt, folder))


def main(given: Sequence[str] | None = None) -> None:
    names = ["nlupp", "nlupp-evenly", "goemotions", "wnut"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--sets", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--development", action="store_true", help="use the development data")
    arguments, rows = parser.parse_args(given), []
    for name in arguments.sets:
        found = [measure(name, arguments.data, x, arguments.development) for x in arguments.seeds]
        rows.append([name, *(f"{mean:.1f}" for mean in np.mean(found, axis=0))])
    print(markdown.table(["Data", "layerknn", "cleanlab"], rows))


if __name__ == "__main__":
    main()
