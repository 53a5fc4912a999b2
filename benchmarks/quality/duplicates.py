"""Plants near duplicates among images and texts, and compares what we and Datalab find.

pip install "cleanlab[datalab]"
python -m benchmarks.quality.duplicates --data DATA

The originals are 3,000 images of CIFAR-10, the first 20 words of about 1,200 film reviews, and
3,000 questions of Banking77. Datalab gets the same pooled vectors as we do, from ResNet-18 or
MiniLM, and also runs with the best of six thresholds in hindsight. Our settings were chosen on
other originals, which `--part development` selects.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

import layerknn as lk
from benchmarks.quality import mistakes
from benchmarks.shared import captures, markdown, pretrained
from layerknn.audit import dataset, findings
from layerknn.audit.dataset import SURFACE, Block

ORIGINALS, PLANTED = 3_000, 200
# The first is Datalab's default.
THRESHOLDS = (0.13, 0.2, 0.3, 0.45, 0.6, 0.8)
Layers = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Planted:
    """The originals, and then a changed copy of each of the first `PLANTED`."""

    kind: str
    samples: list[Any]
    layers: Layers

    @property
    def pooled(self) -> np.ndarray:
        """The encoder's own vectors, with length 1."""
        *_, last = self.layers.values()
        return last / np.linalg.norm(last, axis=1, keepdims=True)


def reencoded(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Saved again as a JPEG of quality 50 to 95."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=int(random.integers(50, 96)))
    return np.asarray(Image.open(file))


def cropped(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Up to 5% cut from each side, at the old size."""
    side = len(pixels)
    cuts = random.uniform(0, 0.05 * side, 4)
    box = (*cuts[:2], *(side - cuts[2:]))
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box))


def mistyped(text: str, random: np.random.Generator) -> str:
    """One letter is dropped, doubled, replaced, or swapped with the next."""
    at = random.choice([i for i in range(len(text) - 1) if text[i].isalpha()])
    first, second = text[at : at + 2]
    other = random.choice(list(ascii_lowercase.replace(first, "")))
    slips = [second, first * 2 + second, other + second, second + first]
    return text[:at] + random.choice([x for x in slips if x != first + second]) + text[at + 2 :]


def images(folder: Path, part: str, change: Callable[..., np.ndarray]) -> Planted:
    _, originals = mistakes.crowd(folder, part)
    layers, random = mistakes.vectors(originals, part), np.random.default_rng(0)
    originals = originals.transpose(0, 2, 3, 1)
    copies = np.stack([change(pixels, random) for pixels in originals[:PLANTED]])
    name = f"activations/resnet18-{change.__name__}-{part}"
    theirs = captures.cached(
        name, lambda: pretrained.layers("resnet18", copies.transpose(0, 3, 1, 2))
    )
    joined = {layer: np.vstack([x[:ORIGINALS], theirs[layer]]) for layer, x in layers.items()}
    return Planted("image", list(map(Image.fromarray, [*originals[:ORIGINALS], *copies])), joined)


def openings(folder: Path) -> list[str]:
    """The first 20 words of each film review."""
    reviews = (pd.read_csv(path, sep="\t") for path in folder.glob("imdb-edits/orig-*.tsv"))
    return [" ".join(text.split()[:20]) for text in pd.concat(reviews)["Text"]]


def texts(name: str, source: Sequence[str], part: str) -> Planted:
    halves = np.array_split(np.random.default_rng(0).permutation(np.unique(source)), 2)
    originals = halves[list(mistakes.PARTS).index(part)][:ORIGINALS].tolist()
    random = np.random.default_rng(0)
    samples = originals + [mistyped(text, random) for text in originals[:PLANTED]]
    file = f"activations/minilm6-mistyped-{name}-{part}"
    layers = captures.cached(file, lambda: pretrained.layers("minilm6", np.array(samples)))
    return Planted("text", samples, layers)


def by_clean(planted: Planted) -> list[np.ndarray]:
    """The groups that `layerknn clean` finds with this encoder."""
    layers = {SURFACE: dataset.surface({planted.kind: planted.samples}), "encoder": planted.pooled}
    block = Block(layers, [bytes(str(n), "ascii") for n in range(len(planted.samples))])
    with tempfile.TemporaryDirectory() as scratch:
        surface_only = planted.kind == "text"
        groups = findings.find([block], None, (), Path(scratch), surface_only=surface_only).groups
    return [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]


def by_repository(layers: Layers) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        repo = lk.Repository.create(Path(scratch) / "run")
        repo.add(layers, np.zeros(len(next(iter(layers.values()))), int))
        return [ids.to_numpy() for _, ids in lk.find_duplicates(repo).groupby("group")["id"]]


def by_datalab(vectors: np.ndarray, threshold: float) -> list[np.ndarray]:
    from cleanlab import Datalab

    with contextlib.redirect_stdout(io.StringIO()):
        lab = Datalab({"id": list(range(len(vectors)))})
        lab.find_issues(features=vectors, issue_types={"near_duplicate": {"threshold": threshold}})
    sets = lab.get_info("near_duplicate")["near_duplicate_sets"]
    return [np.append(row, others) for row, others in enumerate(sets) if len(others)]


def measure(planted: Planted) -> dict[str, tuple[float, float]]:
    """Precision and recall. A reported row is right only if its group has its planted twin."""
    originals = len(planted.samples) - PLANTED

    def scored(groups: Sequence[np.ndarray]) -> tuple[float, float]:
        reported = {row for group in groups for row in group}
        found = {x for group in groups for x in group if x < PLANTED and x + originals in group}
        return 2 * len(found) / max(len(reported), 1), len(found) / PLANTED

    theirs = [scored(by_datalab(planted.pooled, threshold)) for threshold in THRESHOLDS]
    return {
        "`layerknn clean`": scored(by_clean(planted)),
        "`find_duplicates`, default layers": scored(by_repository(planted.layers)),
        "`find_duplicates`, one vector": scored(by_repository({"encoder": planted.pooled})),
        "Datalab, default": theirs[0],
        "Datalab, best threshold": max(theirs, key=lambda x: x[0] * x[1] / max(sum(x), 1e-9)),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for the CIFAR-10N benchmark")
    parser.add_argument("--part", choices=list(mistakes.PARTS), default="scored")
    given = parser.parse_args(argv)
    questions = captures.data("banking77", given.data).train_inputs.tolist()
    results = {
        "Re-encoded images": measure(images(given.data, given.part, reencoded)),
        "Cropped images": measure(images(given.data, given.part, cropped)),
        "Reviews with a typo": measure(texts("reviews", openings(given.data), given.part)),
        "Questions with a typo": measure(texts("questions", questions, given.part)),
    }
    rows = [
        [method, *("{:.2f}, {:.2f}".format(*scores[method]) for scores in results.values())]
        for method in next(iter(results.values()))
    ]
    print(markdown.table(["Precision, recall", *results], rows))


if __name__ == "__main__":
    main()
