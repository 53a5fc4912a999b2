"""A sample of the held-out data that `fit` saw, on which `learn` fits again without the model."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from layerknn.core.errors import Error
from layerknn.core.files import replacing
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector
from layerknn.repository import Repository

FILE = "heldout.npz"
VERSION = 1
MOST_SAMPLES = 4_000
MOST_BYTES = 2**27


@dataclass(frozen=True)
class HeldOut:
    """The sample, in random order. It is empty for a run that has none.

    Attributes:
        arrays: `outputs`, any `views`, and either `ids` or `labels` and `layer0`, `layer1`, ...
        detector: The digest of the detector that was made from it.
    """

    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    detector: str = ""

    def __len__(self) -> int:
        return len(self.arrays.get("outputs", ()))

    def __getitem__(self, rows: slice) -> "HeldOut":
        return replace(self, arrays={name: array[rows] for name, array in self.arrays.items()})


class Reservoir:
    """Draws a random sample of bounded size from blocks of labelled inputs as they stream by."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._kept: dict[str, np.ndarray] = {}
        self._seen = 0

    def tap(self, observation: Observation) -> Observation:
        """Takes its share of a block with every layer's vectors, and returns it without them."""
        arrays = {
            "draws": self._random.random(len(observation)),
            "positions": self._seen + np.arange(len(observation)),
            "labels": observation.truth,
            **_output_arrays(observation.outputs.values, observation.views),
            **{f"layer{number}": x for number, x in enumerate(observation.vectors.values())},
        }
        if self._kept:
            arrays = {name: np.concatenate([self._kept[name], x]) for name, x in arrays.items()}
        self._kept, self._seen = _lowest_draws(arrays), self._seen + len(observation)
        return replace(observation, vectors={})

    def restrict(self, counted: np.ndarray) -> None:
        """Keeps only those that `counted` marks, among all the inputs that streamed by."""
        rows = counted[self._kept["positions"]]
        self._kept = {name: array[rows] for name, array in self._kept.items()}

    def save(self, repository: Repository, detector: Detector) -> None:
        _write(repository, detector, self._kept)


def save_stored(
    repository: Repository, detector: Detector, outputs: np.ndarray, views: np.ndarray | None = None
) -> None:
    """For rows that the model was not trained on, whose vectors and labels are stored already."""
    ids = repository.ids
    names = ids if ids.dtype.kind == "i" else np.array(ids.tolist(), str)
    draws = np.random.default_rng(0).random(len(ids))
    _write(
        repository,
        detector,
        _lowest_draws({"draws": draws, "ids": names, **_output_arrays(outputs, views)}),
    )


def load(repository: Repository) -> HeldOut:
    path = repository.path / FILE
    try:
        with np.load(path) as file:
            arrays = dict(file)
        if arrays.pop("version") > VERSION:
            raise Error(f"{path} comes from a newer layerknn. Upgrade layerknn.")
        detector = str(arrays.pop("detector", ""))
    except FileNotFoundError:
        return HeldOut()
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise Error(f"{path} is damaged ({error}). Restore it, delete it or fit again.") from error
    return HeldOut(arrays, detector)


def _output_arrays(outputs: np.ndarray, views: np.ndarray | None) -> dict[str, np.ndarray]:
    return {"outputs": outputs} | ({} if views is None else {"views": views})


def _lowest_draws(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    each = sum(array[:1].nbytes for array in arrays.values())
    rows = np.argsort(arrays["draws"])[: min(MOST_SAMPLES, MOST_BYTES // max(each, 1))]
    return {name: array[rows] for name, array in arrays.items()}


def _write(repository: Repository, detector: Detector, arrays: Mapping[str, np.ndarray]) -> None:
    content = {name: array for name, array in arrays.items() if name not in ("draws", "positions")}
    with replacing(repository.path / FILE) as temporary, temporary.open("wb") as file:
        np.savez(file, **content, detector=detector._digest, version=VERSION)  # type: ignore[arg-type]
