"""Follows where each tensor of a traced pass comes from, by the names of the operations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# What a tensor's values last went through. Scores end in one of the first three.
Ending = Literal["weights", "softmax", "sigmoid", "activation"]
_ENDINGS: dict[Ending, str] = {
    "softmax": "softmax",
    "sigmoid": "^sigmoid",
    "weights": "linear|dense|matmul|gemm|^(add|b)?mm$|einsum|conv(?!ert)|cdist|cosine",
    "activation": "elu|silu|swish|mish|tanh|norm|lstm|gru|rnn|embedding|attention",
}
_QUANTISING = re.compile(r"^qlinear|quantizelinear")


@dataclass(frozen=True)
class Origin:
    """Where a tensor comes from.

    Attributes:
        steps: A bit for each operation before it that does more than move or add values. The
            lowest stands for the model's inputs.
        weighted: Those of them that multiply by weights.
        channels: The axis of its channels, if an operation gave that away.
    """

    steps: int = 0
    weighted: int = 0
    ending: Ending | None = None
    channels: int | None = None

    @property
    def follows_inputs(self) -> bool:
        return bool(self.steps & 1)

    def leads_to(self, other: "Origin") -> bool:
        """Whether `other` is computed from all that this one is."""
        return not self.steps & ~other.steps

    def weights_since(self, earlier: "Origin") -> int:
        """How many multiplications by weights this one has had, and `earlier` has not."""
        return (self.weighted & ~earlier.weighted).bit_count()

    def channels_first(self, shape: Sequence[int]) -> bool | None:
        """The layout of a tensor whose shape fits both, if it is known."""
        if len(shape) < 3 or shape[1] != shape[-1] or self.channels not in (1, len(shape) - 1):
            return None
        return self.channels == 1


INPUTS = Origin(steps=1)


class Flow:
    """Numbers the operations of one pass."""

    def __init__(self) -> None:
        self._steps, self._weighted = 1, 0

    def unknown(self) -> Origin:
        """For a tensor that was made out of sight, and so may come from anything before it."""
        return Origin(self._steps, self._weighted)

    def through(self, operation: str, given: Sequence[Origin]) -> Origin:
        """The origin of an operation's results, without their channels."""
        name = _plain(operation)
        steps = weighted = 0
        for origin in given:
            steps, weighted = steps | origin.steps, weighted | origin.weighted
        ending = next((kind for kind, names in _ENDINGS.items() if re.search(names, name)), None)
        if ending or "pool" in name:
            bit = 1 << self._steps.bit_length()
            steps, weighted = steps | bit, weighted | bit * (ending == "weights")
            self._steps, self._weighted = self._steps | bit, self._weighted | weighted
        latest = max(given, key=lambda origin: origin.steps, default=Origin())
        return Origin(steps, weighted, ending or latest.ending)


def channels_after(
    operation: str, shape: Sequence[int], given: Sequence[tuple[Origin, Sequence[int]]]
) -> int | None:
    """The channel axis of a result of `shape`, for an operation that does not reorder axes."""
    name = _plain(operation)
    if re.search("conv(?!ert)", name):
        return 1
    if re.search("linear|embedding", name):
        return len(shape) - 1
    for origin, before in given:
        axis = origin.channels
        if axis is not None and len(before) == len(shape) > 2 and before[axis] == shape[axis]:
            return axis
    return len(shape) - 1 if re.search("layer_?norm|rms_?norm", name) else None


def _plain(operation: str) -> str:
    return _QUANTISING.sub("", operation.lower())
