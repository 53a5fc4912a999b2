"""Finds in a batch what the journal keeps of each input."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.observation import Observation
from layerknn.data import previews
from layerknn.data.batches import Batch, arrays_of, is_array
from layerknn.data.previewer import Preview, Previewer
from layerknn.journal.payloads import Sample

MOST_CHARACTERS = 30_000
HELD_BYTES = 2**27
# Of a large input, so many evenly spread values tell it from others.
_DIGESTED = 4_096


@dataclass(frozen=True)
class _Held:
    shown: Preview | None
    sample: Callable[[], Sample]


class Holder:
    """Stands in for `Wanted.preview`, and holds inputs until it is known which ones are queued.

    Args:
        shown: Makes the previews that the assessment keeps, if it keeps any.
    """

    def __init__(
        self, previewer: Previewer, shown: Callable[[Batch], Sequence[Preview]] | None = None
    ) -> None:
        self._previewer, self._shown, self._room = previewer, shown, HELD_BYTES

    def __call__(self, batch: Batch) -> Sequence[Any]:
        shown = self._shown(batch) if self._shown else [None] * len(batch)
        self._room -= samples.size((batch.inputs, batch.originals))
        if self._room < 0:
            make = [sample_of(self._previewer, batch, row) for row in range(len(batch))].__getitem__
        else:
            kept = Batch(samples.copied(batch.inputs), originals=samples.copied(batch.originals))
            make = partial(sample_of, self._previewer, kept)  # type: ignore[assignment]
        return [_Held(one, partial(make, row)) for row, one in enumerate(shown)]

    def parted(self, seen: Observation) -> tuple[Observation, Callable[[int], Sample]]:
        """A block with plain previews, and the function that gives its input at a position."""
        held: Any = seen.previews
        shown = np.fromiter((one.shown for one in held), object) if self._shown else None
        self._room = HELD_BYTES
        return replace(seen, previews=shown), lambda row: held[row].sample()


def sample_of(previewer: Previewer, batch: Batch, row: int) -> Sample:
    """One input's previews, its text or path, and its digest."""
    one = batch if len(batch) == 1 else batch.take(slice(row, row + 1))
    (large,), (small,) = previewer(one, previews.LARGE), previewer(one)
    made = partial(Sample, large, thumbnail=None if small == large else small)
    text, path = _strings(one, "text", "text_pair"), _strings(one, "path", "image", "audio")
    if path and not text:
        whole = os.path.abspath(path[0])  # noqa: PTH100 (a link keeps the name that people know)
        return made(whole, _of_text(whole), is_file=True)
    # Token ids and the rows of a table are previewed as text.
    if not text and b'"kind": "text"' in large.partition(b"\n")[0]:
        text = [str(previews.read(large))]
    if text:
        return made("\n\n".join(text)[:MOST_CHARACTERS], _of_text(" ".join([*text, *path])))
    return made(digest=_of_numbers(one))


def _strings(one: Batch, *keys: str) -> list[str]:
    values = (one.originals[key][0] for key in keys if key in one.originals)
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


def _of_text(text: str) -> bytes:
    return _digest(" ".join(text.split()).encode(errors="replace"))


def _of_numbers(one: Batch) -> bytes | None:
    """None unless the inputs are all arrays."""
    parts = [samples.numbers_of(x) if samples.is_frame(x) else x for x in arrays_of(one.inputs)]
    if not all(is_array(part) and not samples.is_sparse(part) for part in parts):
        return None
    # An odd step does not meet the same column of every line of an image.
    flat = (part.reshape(-1) for part in parts)
    spread = [checks.as_array(x[:: (len(x) // _DIGESTED) | 1], "the inputs") for x in flat]
    return _digest(np.concatenate(spread).astype(np.float32).tobytes())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]
