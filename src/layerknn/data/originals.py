"""An input as a reviewer needs it: its previews, its text or path, and a digest."""

import hashlib
import os
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerknn.core import checks, samples
from layerknn.data import previews
from layerknn.data.batches import Batch, arrays_of, is_array
from layerknn.data.previewer import Previewer

MOST_CHARACTERS = 30_000
# Of a large input, so many evenly spread values tell it from others.
_DIGESTED = 4_096


@dataclass(frozen=True)
class Original:
    """An input itself.

    Attributes:
        preview: As `previews` makes it, large enough to review.
        thumbnail: The preview for its row, if that is a smaller one.
        source: Its whole text, or the path of its file.
        digest: Recognises it when it is given again, for another model to see.
    """

    preview: bytes = b""
    source: str | None = None
    digest: bytes | None = None
    is_file: bool = False
    thumbnail: bytes | None = None


def original_of(previewer: Previewer, batch: Batch, row: int) -> Original:
    """One input's previews, its text or path, and its digest."""
    one = batch if len(batch) == 1 else batch.take(slice(row, row + 1))
    (large,), (small,) = previewer(one, previews.LARGE), previewer(one)
    made = partial(Original, large, thumbnail=None if small == large else small)
    text, path = _strings(one, "text", "text_pair"), _strings(one, "path", "image", "audio")
    if path and not text:
        whole = os.path.abspath(path[0])  # noqa: PTH100 (a link keeps the name that people know)
        return made(whole, _text_digest(whole), is_file=True)
    # Token ids and the rows of a table are previewed as text.
    if not text and large and previews.is_text(large):
        text = [str(previews.read(large))]
    if text:
        return made("\n\n".join(text)[:MOST_CHARACTERS], _text_digest(" ".join([*text, *path])))
    return made(digest=_number_digest(one))


def _strings(one: Batch, *keys: str) -> list[str]:
    values = (one.originals[key][0] for key in keys if key in one.originals)
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


def _text_digest(text: str) -> bytes:
    return _digest(" ".join(text.split()).encode(errors="replace"))


def _number_digest(one: Batch) -> bytes | None:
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
