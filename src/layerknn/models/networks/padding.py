"""Which tokens of a batch are padding, and how many tokens each layer makes of the real ones.

`xp` is the array library, `numpy` or `torch`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from layerknn.core import checks, samples
from layerknn.data.batches import arrays_of

MOST_PASSES = 20
MOST_STRIDE = 4_096
# Tokens by layer for an input of some length, or None if the model rejects that length.
TokenCounter = Callable[[int], Mapping[str, int] | None]
# A further pass must save each thread so many tokens. MiniLM needs about half of that to gain.
TOKENS_PER_PASS = 64


class Padding(NamedTuple):
    """Where the model's inputs have no known mask: the input that has `value` at padding."""

    name: str | int | None
    position: Annotated[int, Meta(ge=0)]
    value: int


def token_mask(named: dict[str, Any], inverted: str | None = None) -> Any:
    """Which tokens are real, (n, tokens), if one of the inputs `named` is a mask.

    A mask whose name ends in `inverted` marks the padding instead.
    """
    for name, values in named.items():
        if values.ndim == 2 and (
            name in ("attention_mask", "mask") or name.endswith("padding_mask")
        ):
            return values == 0 if inverted and name.endswith(inverted) else values != 0
    return None


def padded_right(xp: Any, named: dict[str, Any], mask: Any) -> dict[str, Any]:
    """The inputs with each sample's leading padding moved to its end.

    Hugging Face models count positions from the first column and look for [CLS] there, so padding
    on the left would change a text's vectors, and its prediction too.
    """
    count, length = mask.shape
    rows = xp.arange(count, device=mask.device)[:, None]
    columns = (xp.arange(length, device=mask.device) + (mask * 1).argmax(1)[:, None]) % length
    return {
        name: values[rows, columns] if values.shape[:2] == mask.shape else values
        for name, values in named.items()
    }


def guesses(inputs: Any) -> Iterator[Padding]:
    """The values that end some rows of an input and stand nowhere else, as padding would."""
    names = list(inputs) if isinstance(inputs, dict) else None
    for position, array in enumerate(arrays_of(inputs)):
        values = checks.as_array(array, "the inputs") if array.ndim == 2 else np.empty((0, 0))
        if values.shape[1] < 2 or not np.array_equal(values, values.astype(np.float64).round()):
            continue
        for value in np.unique(values[:, -1]):
            real = values != value
            is_tail = real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all()
            # One rare token may end a row by chance.
            if is_tail and np.ptp(real.sum(1)) > 0 and not real[:, -2].all():
                yield Padding(names[position] if names else None, position, int(value))


def guessed_mask(inputs: Any, padding: Padding | None) -> np.ndarray | None:
    """Which tokens are real, by one of those guesses."""
    if padding is None:
        return None
    arrays = arrays_of(inputs)
    if isinstance(inputs, dict) and padding.name in inputs:
        array = inputs[padding.name]
    elif padding.position < len(arrays):
        array = arrays[padding.position]
    else:
        return None
    return checks.as_array(array, "the inputs") != padding.value if array.ndim == 2 else None


def unpadded(inputs: Any, row: int, mask: np.ndarray | None) -> Any:
    """One sample, without the padding at its ends."""
    if mask is None or not mask[row].any():
        return samples.each(lambda array: array[row : row + 1], inputs)
    first, last = np.flatnonzero(mask[row])[[0, -1]]
    return _columns(inputs, row, mask, np.arange(first, last + 1))


def by_length(lengths: np.ndarray, least: float) -> list[np.ndarray]:
    """Groups of rows with like `lengths`. Each cut saves more than `least` tokens of padding."""

    def cut(rows: np.ndarray) -> list[np.ndarray]:
        saved = np.arange(1, len(rows) + 1) * (lengths[rows[-1]] - lengths[rows])
        if saved.max() <= least:
            return [rows]
        return [group for part in np.split(rows, [saved.argmax() + 1]) for group in cut(part)]

    return cut(np.argsort(lengths, kind="stable"))


def trimmed(inputs: dict[str, Any], rows: np.ndarray, mask: np.ndarray) -> dict[str, Any]:
    """Some samples of a tokenizer's arrays, without the padding that they all have."""
    return {name: values[np.ix_(rows, mask[rows].any(axis=0))] for name, values in inputs.items()}


def resized(inputs: Any, row: int, mask: np.ndarray, length: int) -> Any:
    """One sample, cut or repeated to `length` real tokens. It keeps its last, which may end it."""
    real = np.flatnonzero(mask[row])
    body = np.resize(real[:-1] if len(real) > 1 else real, length - 1)
    return _columns(inputs, row, mask, np.append(body, real[-1]))


def with_zeros(sample: Any, length: int, longer: int) -> Any:
    """A sample that `resized` gave, filled up with zeros."""

    def filled(array: np.ndarray) -> np.ndarray:
        axis = _token_axis(array, length)
        return np.pad(array, [(0, longer - length if x == axis else 0) for x in range(array.ndim)])

    return samples.each(filled, sample)


def _columns(inputs: Any, row: int, mask: np.ndarray, columns: np.ndarray) -> Any:
    def taken(array: Any) -> np.ndarray:
        values = checks.as_array(array[row : row + 1], "the inputs")
        if axis := _token_axis(values, mask.shape[1]):
            return values.take(columns, axis)
        is_length = values.ndim == 1 and values.dtype.kind in "iu" and values[0] == mask[row].sum()
        return np.full_like(values, mask[row, columns].sum()) if is_length else values

    return samples.each(taken, inputs)


def _token_axis(array: np.ndarray, length: int) -> int | None:
    return next((axis for axis in range(1, array.ndim) if array.shape[axis] == length), None)


def learn_lengths(
    count: TokenCounter, names: Collection[str], longest: int
) -> dict[str, tuple[int, int]]:
    """The stride and offset of those layers that have them, found by trying some lengths.

    Added tokens, convolutions and poolings, in any order, all give ⌊(length + offset) / stride⌋.
    A fixed length has the stride 0.
    """
    counted: dict[int, Mapping[str, int]] = {}
    untried = np.arange(1, longest + 1)
    for turn in range(MOST_PASSES):
        if len(counted) < 2:
            lengths = [untried[len(untried) // 3 if turn else -1]] if len(untried) else []
        else:
            lengths = [x for name in names for x in _telling(_rules(counted, name), untried)]
        if not lengths:
            break
        length = int(lengths[0])
        if found := count(length):
            counted[length], untried = found, untried[untried != length]
        elif turn:  # It is too short, or the model takes one length only.
            untried = untried[untried > length]
            if turn > 3 and len(counted) < 2:
                break
        else:
            untried = untried[:-1]
    learnt = {}
    for name in names:
        if len({tokens[name] for tokens in counted.values()}) <= 1:
            learnt[name] = (0, 0)
        elif len(rules := _rules(counted, name)):
            learnt[name] = (int(rules[0, 0]), int(rules[0, 1] + rules[0, 2]) // 2)
    return learnt


def _rules(counted: Mapping[int, Mapping[str, int]], name: str) -> np.ndarray:
    """Rows of a stride and the least and largest offset that fit all that was `counted`."""
    if len({tokens[name] for tokens in counted.values()}) == 1:
        return np.empty((0, 3), np.int64)
    strides = np.arange(1, MOST_STRIDE + 1)
    least = np.array([tokens[name] * strides - length for length, tokens in counted.items()])
    rules = np.stack([strides, least.max(0), least.min(0) + strides - 1], 1)
    return rules[rules[:, 1] <= rules[:, 2]]


def _telling(rules: np.ndarray, lengths: np.ndarray) -> list[int]:
    """The length on which the rules disagree most, if they do on any."""
    if not len(rules) or not len(lengths):
        return []
    # A sample of the rules and a short and a long stretch of lengths are enough to choose by.
    rules = rules[np.linspace(0, len(rules) - 1, min(len(rules), 8)).astype(int)]
    stretch = 2 * int(rules[:, 0].max()) + 1
    lengths = np.union1d(lengths[len(lengths) // 8 :][:stretch], lengths[-stretch:])
    offsets = np.linspace(rules[:, 1], rules[:, 2], 8).round().astype(np.int64)
    tokens = (lengths + offsets[:, :, None]) // rules[:, :1]
    spread = tokens.reshape(-1, len(lengths)).var(0).round(9)
    # Inputs that are shorter than a kernel follow no rule, so the longest is best.
    return [int(lengths[spread == spread.max()][-1])] if spread.any() else []


def alike(lengths: Sequence[int], room: int, padding: float = np.inf) -> Iterator[list[int]]:
    """Groups of positions with like `lengths`, each of which fits in `room` when padded.

    A group has at most so much `padding`.
    """
    group: list[int] = []
    used = 0
    for position in np.argsort(lengths, kind="stable").tolist():
        padded = len(group) * lengths[position]
        if group and (padded + lengths[position] > room or padded - used > padding):
            yield group
            group, used = [], 0
        group.append(position)
        used += lengths[position]
    yield group
