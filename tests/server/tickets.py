"""Made-up support tickets, and a weak model of them that a server can import quickly."""

import numpy as np

import layerknn as lk

NAMES = ["billing", "delivery", "login"]
WORDS = [
    ["invoice", "charged", "refund", "card", "price", "fee", "payment", "receipt"],
    ["parcel", "courier", "late", "address", "track", "damaged", "missing", "ship"],
    ["password", "locked", "reset", "code", "email", "access", "account", "user"],
]
_CLASS = {word: index for index, words in enumerate(WORDS) for word in words}
_ALL = list(_CLASS)


def labelled(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    texts = [
        " ".join(random.choice(WORDS[label] if random.random() < 0.5 else _ALL) for _ in range(7))
        for label in labels
    ]
    return texts, [NAMES[label] for label in labels]


def scores(texts):
    counts = np.zeros((len(texts), 3))
    for row, text in enumerate(texts):
        if "poison" in text:
            raise RuntimeError("The model cannot take this.")
        for word in text.split():
            if word in _CLASS:
                counts[row, _CLASS[word]] += 1
    return counts


def vectors(texts):
    return np.array([[1, *map(text.split().count, _ALL)] for text in texts], np.float32)


def model():
    return scores


def encoder():
    return vectors


def opened(run, model=scores, **more):
    return lk.Monitor.open(run, model, encoder=vectors, **more)


def inputs(count, seed, prefix="t"):
    texts, labels = labelled(count, seed)
    return [{"id": f"{prefix}{at}", "text": text} for at, text in enumerate(texts)], labels
