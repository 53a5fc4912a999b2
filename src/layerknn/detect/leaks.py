"""Warnings for held-out data that was not really held out."""

import warnings
import zlib

import numpy as np

from layerknn.table import NeighborTable

SKETCH = 256
# Real data sets hold a few duplicates, which do no harm.
_TOLERATED = 0.1


def warn_if_training_data(table: NeighborTable) -> None:
    """Warns if many inputs lie on a stored row at every layer, up to rounding."""
    nearest = table.distances[:, :, 0]
    typical = np.median(table.distances[:, :, -1], axis=0)
    copies = int((nearest <= 1e-3 * typical).all(axis=1).sum())
    if copies > _TOLERATED * len(table):
        warnings.warn(
            f"{copies} of these {len(table)} samples are in the repository, so they look like "
            "training data and the figures would be too good. Use held-out data that the model "
            "was not trained on.",
            stacklevel=4,
        )


def sketch(table: NeighborTable) -> tuple[int, ...]:
    """The smallest hashes of the table's rows: a sample by which to recognise them later."""
    return tuple(np.unique(_hashes(table))[:SKETCH].tolist())


def warn_if_fitted_on(table: NeighborTable, fitted: tuple[int, ...]) -> None:
    """Warns if many of the table's rows were in the table whose sketch is `fitted`."""
    hashes = _hashes(table)
    comparable = hashes[hashes <= fitted[-1]] if len(fitted) == SKETCH else hashes
    seen = np.isin(comparable, fitted)
    if seen.sum() > max(2, _TOLERATED * len(seen)):
        warnings.warn(
            f"About {seen.mean():.0%} of these samples were also used to fit the detector, so the "
            "figures would be too good and guarantees would not hold. Use separate data.",
            stacklevel=4,
        )


def _hashes(table: NeighborTable) -> np.ndarray:
    """Of the nearest row in the first and the last layer, and its distance to ten bits.

    These mostly survive another batch size, which changes last digits, and added or removed rows.
    """
    ids = table.ids[:, [0, -1], 0].tolist()
    coarse = (table.distances[:, [0, -1], 0].astype(np.float32).view(np.uint32) >> 13).tolist()
    texts = (" ".join(map(str, [*names, *bits])) for names, bits in zip(ids, coarse, strict=True))
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], dtype=np.int64)
