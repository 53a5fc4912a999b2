"""Finds how many tokens a layer has for an input of a given length, by trying some lengths.

Added tokens, convolutions and poolings, in any order, all give ⌊(length + offset) / stride⌋.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

MOST_PASSES = 20
MOST_STRIDE = 4_096
# Tokens by layer for an input of some length, or None if the model rejects that length.
Count = Callable[[int], Mapping[str, int] | None]


def learn(count: Count, names: Collection[str], longest: int) -> dict[str, tuple[int, int]]:
    """The stride and offset of those layers that have them. A fixed length has the stride 0."""
    seen: dict[int, Mapping[str, int]] = {}
    untried = np.arange(1, longest + 1)
    for turn in range(MOST_PASSES):
        if len(seen) < 2:
            lengths = [untried[len(untried) // 3 if turn else -1]] if len(untried) else []
        else:
            lengths = [x for name in names for x in _telling(_rules(seen, name), untried)]
        if not lengths:
            break
        length = int(lengths[0])
        if found := count(length):
            seen[length], untried = found, untried[untried != length]
        elif turn:  # It is too short, or the model takes one length only.
            untried = untried[untried > length]
            if turn > 3 and len(seen) < 2:
                break
        else:
            untried = untried[:-1]
    learnt = {}
    for name in names:
        if len({tokens[name] for tokens in seen.values()}) <= 1:
            learnt[name] = (0, 0)
        elif len(rules := _rules(seen, name)):
            learnt[name] = (int(rules[0, 0]), int(rules[0, 1] + rules[0, 2]) // 2)
    return learnt


def _rules(seen: Mapping[int, Mapping[str, int]], name: str) -> np.ndarray:
    """Rows of a stride and the least and largest offset that fit all that was `seen`."""
    if len({tokens[name] for tokens in seen.values()}) == 1:
        return np.empty((0, 3), np.int64)
    strides = np.arange(1, MOST_STRIDE + 1)
    least = np.array([tokens[name] * strides - length for length, tokens in seen.items()])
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
