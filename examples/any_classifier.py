"""Six classifiers that are no plain neural network, each monitored in about ten lines.

    python -m examples.any_classifier --data DATA [census words column reviews intents digits]

Each function gives a fitted monitor and test data. docs/benchmarks/quality.md has the results.
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy.signal import spectrogram
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import layerknn as lk
from benchmarks.shared import datasets, markdown

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INTENTS = {
    "lost_or_stolen_card": "stolen",
    "card_arrival": "delivery",
    "exchange_rate": "exchange",
    "request_refund": "refund",
    "terminate_account": "closing",
}
PROMPT = """A bank sorts messages by topic: stolen, delivery, exchange, refund or closing.
Message: {text}
Topic:"""


def questions(data, part):
    """Banking77's questions in random order, with the columns `text` and `label`."""
    table = pd.read_csv(data / "banking77" / f"{part}.csv").rename(columns={"category": "label"})
    return table.sample(frac=1, random_state=0)


def tfidf(train):
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=20))
    return model.fit(train["text"], train["label"])


def words(data, run):
    """TF-IDF with logistic regression on Banking77."""
    train, later = questions(data, "train")[:3_000], questions(data, "test")[:2_000]
    monitor = lk.Monitor.build(tfidf(train), (train["text"], train["label"]), run, encoder=MINILM)
    return monitor.fit(later[:1_000]), later[1_000:]


def column(data, run):
    """A column of classes alone: the answers of that model, as a hosted one would give them."""
    table = questions(data, "test")[:2_000]
    table["answer"] = tfidf(questions(data, "train")[:3_000]).predict(table["text"])
    monitor = lk.Monitor.from_labelled("column:answer", table[:1_000], run, MINILM, max_risk=None)
    return monitor, table[1_000:]


def reviews(data, run):
    """The pretrained SST-2 DistilBERT on film reviews, without its training data."""
    from transformers import pipeline

    labelled, test = (
        pd.read_csv(data / "imdb-edits" / name, sep="\t", header=0, names=["label", "text"])
        for name in ("orig-train.tsv", "orig-test.tsv")
    )
    labelled = labelled.drop_duplicates("text").sample(400, random_state=0)
    model = pipeline("text-classification", SST2)
    return lk.Monitor.from_labelled(model, labelled, run, max_risk=None, batch_size=1), test


def intents(data, run):
    """SmolLM2 picking among five intents of Banking77."""
    table = questions(data, "train").query("label in @INTENTS")[:450]
    model = lk.LabelWords("HuggingFaceTB/SmolLM2-135M-Instruct", PROMPT, INTENTS, chat=False)
    return lk.Monitor.from_labelled(model, table[:200], run, max_risk=None), table[200:]


def census(data, run):
    """Boosted trees on the census table, with its categories as they are."""
    table = pd.read_parquet(data / "employment" / "reference.parquet")
    table = table.sample(20_000, random_state=0)
    inputs, labels = table[[name for name in table if name.isupper()]], table["employed"]
    train, heldout, test = (
        (inputs[a:b], labels[a:b]) for a, b in ((0, 10_000), (10_000, 14_000), (14_000, 20_000))
    )
    model = HistGradientBoostingClassifier(random_state=0).fit(*train)
    return lk.Monitor.build(model, train, run).fit(heldout), test


def spectra(sounds):
    """The log energy of 32 bands in each quarter of a recording."""
    bands = (spectrogram(sound["array"], nperseg=64)[2][1:] for sound in sounds)
    quarters = ([part.mean(1) for part in np.array_split(x, 4, axis=1)] for x in bands)
    return np.log(np.array(list(quarters)).reshape(len(sounds), -1) + 1e-10)


def digits(data, run):
    """Logistic regression on the spectra of spoken digits, used on three new speakers."""
    files = datasets.files_in(next(data.glob("spoken-digits*")))
    table = pd.DataFrame(
        (
            *path[-1].split("_")[:2],
            {"array": soundfile.read(io.BytesIO(x))[0], "sampling_rate": 8000},
        )
        for path, x in sorted(files.items())
        if path[-1].endswith(".wav")
    ).set_axis(["label", "speaker", "audio"], axis=1)
    known = table.pop("speaker") < "m"
    train, later = table[known], table[~known].sample(500, random_state=0)
    model = make_pipeline(
        FunctionTransformer(spectra), StandardScaler(), LogisticRegression(max_iter=500)
    )
    model.fit(list(train["audio"]), train["label"])
    encoder = "facebook/wav2vec2-base-960h"
    return lk.Monitor.from_labelled(model, later[:250], run, encoder, max_risk=None), later[250:]


EXAMPLES = {x.__name__: x for x in (census, words, column, reviews, intents, digits)}
HEADER = ["Example", "Test samples", "AUROC, the model's confidence", "AUROC, layerknn"]
HEADER += ["Gain, 95% interval", "Errors of the model", "Errors of the second opinion"]


def figures(monitor, test):
    """The cells of a row under `HEADER`, but for the first."""
    result = monitor.assess(test)
    labels = np.asarray(test[1] if isinstance(test, tuple) else test["label"])
    if names := monitor.repository.class_names:
        labels = np.array([[x.lower() for x in names].index(str(y).lower()) for y in labels])
    wrong = result.prediction != labels
    # Rounded, so that a constant confidence is not ranked by its last bits.
    doubts = -result.confidence.round(7), result.error_probability
    draws = np.random.default_rng(0).integers(len(wrong), size=(200, len(wrong)))
    gains = [np.subtract(*(roc_auc_score(wrong[x], y[x]) for y in doubts[::-1])) for x in draws]
    low, high = 100 * np.quantile(gains, [0.025, 0.975])
    aurocs = [f"{100 * roc_auc_score(wrong, doubt):.1f}" for doubt in doubts]
    errors = [f"{share:.1%}" for share in (wrong.mean(), np.mean(result.second_opinion != labels))]
    return [f"{len(wrong):,}", *aurocs, f"{low:+.1f} to {high:+.1f}", *errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("names", nargs="*", metavar="EXAMPLE", default=list(EXAMPLES))
    arguments = parser.parse_args()
    print(markdown.table(HEADER, []))
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            cells = figures(*EXAMPLES[name](arguments.data, Path(folder) / "run"))
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
