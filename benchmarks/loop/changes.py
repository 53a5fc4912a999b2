"""Months of real texts, images, sounds and census rows, with a change that begins on day 9."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

from benchmarks.loop.stream import Labelled, Stream
from benchmarks.shared import datasets, spoken, styles

DAYS, CALM_DAYS = 24, 8
START, DAILY = 1_000, 400
BANDS, MOMENTS = 20, 8


def _rows(
    usual: np.ndarray,
    new: np.ndarray,
    share: float,
    random: np.random.Generator,
    start: int = START,
    daily: int = DAILY,
) -> list[np.ndarray]:
    """The rows for training, those held out, and each day's, in which `new` get their `share`."""
    usual_left, new_left = iter(usual), iter(new)
    parts = [np.fromiter(usual_left, int, start) for _ in range(2)]
    for day in range(DAYS):
        count = round(share * daily) * (day >= CALM_DAYS)
        rows = np.fromiter(usual_left, int, daily - count), np.fromiter(new_left, int, count)
        parts.append(random.permutation(np.concatenate(rows)))
    return parts


def _stream(parts: list[tuple[np.ndarray, np.ndarray]], max_risk: float) -> Stream:
    train, heldout, *days = (
        Labelled(x.astype(np.float32), np.array([f"class {label:02}" for label in y]))
        for x, y in parts
    )
    return Stream(train, heldout, days, max_risk)


def _scaled(vectors: np.ndarray) -> np.ndarray:
    """With a total variance of 1, much as MiniLM's have, so that one penalty suits every model."""
    return vectors / np.sqrt(vectors.var(axis=0).sum())


@cache
def _questions(folder: Path) -> dict[str, np.ndarray]:
    def encode() -> dict[str, np.ndarray]:
        from sentence_transformers import SentenceTransformer

        data = datasets.load("banking77", folder)
        texts = [*data.test_inputs.tolist(), *data.train_inputs.tolist()]
        vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)
        return {"x": np.asarray(vectors), "y": np.append(data.test_labels, data.train_labels)}

    return datasets.cached("vectors/banking77", encode)


def banking(change: str, folder: Path, seed: int) -> Stream:
    """Customers' questions, as MiniLM's vectors.

    Under "new", a fifth of the inputs are of classes that were left out at the start. Under
    "meaning", a tenth of the classes count as other classes.
    """
    random, data = np.random.default_rng(seed), _questions(folder)
    order, classes = random.permutation(len(data["y"])), data["y"].max() + 1
    # Where large classes are left out, the others have too few questions for a month.
    needed = 2 * START + DAYS * DAILY - (DAYS - CALM_DAYS) * DAILY // 5
    while True:
        x, y = data["x"][order], random.permutation(classes)[data["y"][order]]
        late = (y >= int(0.8 * classes)) & (change == "new")
        if (~late).sum() >= needed:
            break
    parts = _rows(np.flatnonzero(~late), np.flatnonzero(late), 0.2 * late.any(), random)
    later = y + (classes // 10) * ((y < classes // 10) & (change == "meaning"))
    labels = [y] * (2 + CALM_DAYS) + [later] * (DAYS - CALM_DAYS)
    return _stream([(x[rows], now[rows]) for rows, now in zip(parts, labels, strict=True)], 0.05)


def _arrival(
    x: np.ndarray, y: np.ndarray, new: np.ndarray, share: float, seed: int, **sizes: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The parts of a month in which the inputs that are `new` arrive with the change."""
    random = np.random.default_rng(seed)
    usual, later = (random.permutation(np.flatnonzero(kind)) for kind in (~new, new))
    return [(x[rows], y[rows]) for rows in _rows(usual, later, share, random, **sizes)]


@cache
def _pictures(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vectors of one length, labels, and which are sketches."""
    found = [styles.layers(style, folder) for style in (styles.PHOTOGRAPHS, "sketches")]
    x = np.vstack([[*layers.values()][-1] for layers, _ in found])
    y = np.concatenate([labels for _, labels in found])
    return (
        _scaled(x / np.linalg.norm(x, axis=1, keepdims=True)),
        y,
        np.arange(len(y)) >= len(found[0][1]),
    )


def images(folder: Path, seed: int) -> Stream:
    """CIFAR-10's photographs, as ResNet-18's vectors. Two in five turn into pencil sketches.

    The model gets three photographs in ten wrong, so the budget is 15%.
    """
    return _stream(_arrival(*_pictures(folder), 0.4, seed), 0.15)


def _spectra(wave: np.ndarray) -> np.ndarray:
    """The log energy in `BANDS` bands at `MOMENTS` parts of a recording, less its mean."""
    power = signal.spectrogram(np.trim_zeros(wave), nperseg=200, noverlap=160, nfft=512)[2]
    edges = (np.geomspace(45, 45 + len(power), BANDS + 1)[:-1] - 45).round().astype(int)
    bands, loudness = np.add.reduceat(power, edges), power.sum(axis=0)
    first, last = np.flatnonzero(loudness > 3e-3 * loudness.max())[[0, -1]]
    logs = np.log(bands + 1e-5 * bands.max())
    moments = logs[:, np.linspace(first, last, 4 * MOMENTS).round().astype(int)]
    found = moments.reshape(BANDS, MOMENTS, 4).mean(axis=2).ravel()
    return found - found.mean()


@cache
def _recordings(folder: Path) -> dict[str, np.ndarray]:
    def measure() -> dict[str, np.ndarray]:
        found = spoken.Recordings.read(folder)
        x = _scaled(np.array([_spectra(wave) for wave in found.waves]))
        return {"x": x, "y": found.labels, "speakers": found.speakers}

    return datasets.cached("vectors/spoken-digits", measure)


def sounds(folder: Path, seed: int) -> Stream:
    """Spoken digits, as coarse spectra. Two speakers of six were left out, and then speak half."""
    data = _recordings(folder)
    left_out = np.random.default_rng(seed).choice(np.unique(data["speakers"]), 2, replace=False)
    new = np.isin(data["speakers"], left_out)
    return _stream(_arrival(data["x"], data["y"], new, 0.5, seed, start=400, daily=72), 0.05)


@cache
def _people(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vectors, labels and years, in the order of time."""
    reference, later, targets = (
        pd.read_parquet(folder / "employment" / f"{name}.parquet")
        for name in ("reference", "analysis", "analysis_target")
    )
    table = pd.concat([reference, later.merge(targets, on="id")])
    codes = pd.get_dummies(table.loc[:, "SCHL":"RAC1P"].astype("category"), dtype=np.float32)
    # Employment rises and falls with age, which a linear model can follow only through bumps.
    ages = np.exp(-np.square((table[["AGEP"]].to_numpy(np.float32) - np.arange(0, 100, 8)) / 8))
    x = _scaled(np.hstack([codes.to_numpy(), ages], dtype=np.float32))
    return x, table["employed"].to_numpy(int), table["year"].to_numpy()


def census(folder: Path, seed: int) -> Stream:
    """Whether a person is employed. 2015 is usual, and the later days run through 2016 to 2018.

    About one answer in five is wrong here, so the budget is 10%.
    """
    (x, y, years), random = _people(folder), np.random.default_rng(seed)
    later = random.choice(np.flatnonzero(years > 2015), (DAYS - CALM_DAYS) * DAILY, replace=False)
    parts = _rows(random.permutation(np.flatnonzero(years == 2015)), np.sort(later), 1, random)
    return _stream([(x[rows], y[rows]) for rows in parts], 0.1)


MONTHS: dict[str, tuple[str, Callable[[Path, int], Stream]]] = {
    "steady": ("Banking77, no change", partial(banking, "steady")),
    "new": ("Banking77, new classes", partial(banking, "new")),
    "meaning": ("Banking77, changed meanings", partial(banking, "meaning")),
    "images": ("Photographs, then sketches", images),
    "sounds": ("Spoken digits, new speakers", sounds),
    "census": ("Census, later years", census),
}
