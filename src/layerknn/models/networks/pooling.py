"""Reduces a layer's tensor to one vector per sample, and says how far rounding may move that.

Pooling runs on the device where the tensor is. `xp` is the array library, `numpy` or `torch`: only
what both spell alike is used.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.models.networks.trace import Spot

POOLS = ("auto", "flatten")
FRAME_ORDERS = ("by sample", "by frame")
# Not a method to store: it gives the length of a sequence in place of a vector.
COUNT = "count"
GRID_SIDE = 4
GRID_VALUES = 2_048
# The largest `gap` that each precision explains. Accelerators round float32 to ten bits in places,
# and processors differ in how they add up products of 8-bit integers.
ROUNDING = {"float32": 3e-4, "accelerator": 0.01, "float16": 0.02, "bfloat16": 0.1, "int8": 0.25}


@dataclass(frozen=True)
class Layer:
    """How one layer becomes vectors.

    Attributes:
        shape: One sample's shape when the layer was chosen. Image sizes and lengths may vary.
        width: The number of values per vector.
        method: `flatten` keeps every value, `grid` averages a feature map over `grid` cells,
            `mean` averages the tokens that are not padding, and `last` takes the last of those.
        part: Which of the model's several outputs it is, if it is one.
        frames: `by sample` or `by frame`, if each sample has several frames along the batch axis
            in that order. `shape` is then one frame's. `pool="auto"` averages the frames.
        stride: Of an input with m real tokens, this layer has ⌊(m + offset) / stride⌋. With a
            stride of 0, its tokens have nothing to do with the input's.
        appended: How many of `offset` added tokens come after the input's, and not before.
    """

    name: str
    shape: tuple[int, ...]
    width: int
    method: str
    batch_axis: int
    channels_first: bool
    grid: tuple[int, ...]
    part: str | None = None
    frames: str | None = None
    stride: int = 1
    offset: int = 0
    appended: int = 0

    @property
    def tokens(self) -> int | None:
        """The length of a sequence that is pooled under the mask, when the layer was chosen."""
        pools_tokens = self.method in ("mean", "last") and not self.frames
        return self.shape[self.channels_first] if pools_tokens else None

    @property
    def is_sound(self) -> bool:
        """Whether its values fit one another, as those of a stored layer must."""
        rank = len(self.shape)
        ranks = {"flatten": rank, "grid": len(self.grid) + 1, "mean": 2, "last": 2}
        return (
            min(*self.shape, *self.grid, self.width, self.stride + 1) > 0
            and 0 <= self.batch_axis <= rank == ranks.get(self.method)
            and max(self.grid, default=1) <= GRID_SIDE
            and self.frames in (None, *FRAME_ORDERS)
        )


def plan(spot: Spot, pool: str, masked: bool) -> Layer:
    """Settles how a layer is pooled."""
    shape, method, width = spot.shape, "flatten", spot.size
    grid: tuple[int, ...] = ()
    if pool == "auto" and len(shape) > 1:
        width, *sides = shape if spot.channels_first else (shape[-1], *shape[:-1])
        if len(sides) == 1 and (masked or not spot.channels_first):
            method = "last" if spot.last_token else "mean"
        else:
            grids = [tuple(min(side, most) for side in sides) for most in range(GRID_SIDE, 0, -1)]
            grid = next((g for g in grids if width * prod(g) <= GRID_VALUES), grids[-1])
            method, width = "grid", width * prod(grid)
    layer = Layer(spot.name, shape, width, method, spot.batch_axis or 0, spot.channels_first, grid)
    if spot.frames > 1:
        kept = spot.frames if pool == "flatten" else 1
        return replace(layer, frames=FRAME_ORDERS[0], width=width * kept)
    return layer


def pooled(xp: Any, values: Any, layer: Layer, count: int, mask: Any = None) -> Any:
    """Vectors of shape (count, width), which may be a view of the float32 tensor `values`.

    `mask` has shape (count, tokens) and is false at padding.
    """
    if layer.frames and values.ndim and len(values) and len(values) % count == 0:
        return _pooled_frames(xp, values, layer, count, mask)
    if count == 1 and values.ndim <= len(layer.shape) and prod(values.shape) == prod(layer.shape):
        values = values.reshape(1, *layer.shape)  # The model squeezed the batch axis away.
    elif values.ndim == len(layer.shape) + 1 and values.shape[layer.batch_axis] == count:
        values = xp.moveaxis(values, layer.batch_axis, 0) if layer.batch_axis else values
    else:
        raise ArgumentError(
            f'Layer "{layer.name}" has shape {tuple(values.shape)} for {count} samples, but had '
            f"{layer.shape} per sample before. Give the model inputs like those."
        )
    if layer.method == "grid":
        values = values if layer.channels_first else xp.moveaxis(values, -1, 1)
        for axis, cells in enumerate(layer.grid, start=2):
            values = _average_cells(xp, values, axis, cells)
    elif layer.method != "flatten":
        tokens = xp.moveaxis(values, 1, -1) if layer.channels_first else values
        if layer.method == COUNT:
            return xp.full_like(tokens[:, 0, :1], tokens.shape[1])
        real = _own_mask(xp, mask, tokens.shape[1], layer)
        values = reduce_tokens(xp, tokens, real, last=layer.method == "last")
    return _checked(values, layer)


def _checked(values: Any, layer: Layer) -> Any:
    if checks.width(values) != layer.width:
        raise ArgumentError(
            f'Layer "{layer.name}" has {checks.width(values):,} values per sample here and had '
            f'{layer.width:,} before. Give inputs of one size, or use pool="auto" if they vary.'
        )
    return values.reshape(len(values), layer.width)


def _pooled_frames(xp: Any, values: Any, layer: Layer, count: int, mask: Any) -> Any:
    width = prod(layer.shape) if layer.method == "flatten" else layer.width
    each = pooled(xp, values, replace(layer, frames=None, width=width), len(values))
    if layer.frames == FRAME_ORDERS[0]:
        frames = each.reshape(count, -1, width)
    else:
        frames = xp.moveaxis(each.reshape(-1, count, width), 1, 0)
    if width != layer.width:
        return _checked(frames, layer)
    fits = mask is not None and mask.shape[1] == frames.shape[1]
    return reduce_tokens(xp, frames, mask if fits else None, last=False)


def _own_mask(xp: Any, mask: Any, length: int, layer: Layer) -> Any:
    """Which of a layer's `length` tokens are real, if `mask` says so of the input's."""
    if mask is None or layer.stride == 0:
        return None
    if (layer.stride, layer.offset) == (1, 0):
        return mask
    columns = xp.arange(length, device=mask.device)
    if layer.stride == 1 and layer.offset > 0:
        columns = columns - (layer.offset - layer.appended)
        within = columns.clip(0, mask.shape[1] - 1)
        return mask[:, within] | (columns != within)
    start = ((mask * 1).argmax(1) // layer.stride).clip(0, length - 1)[:, None]
    real = ((mask.sum(1) + layer.offset) // layer.stride).clip(1)[:, None]
    return (columns >= start) & (columns < start + real)


def _average_cells(xp: Any, values: Any, axis: int, cells: int) -> Any:
    """Adaptive average pooling: cell i covers ⌊i·side/cells⌋ up to ⌈(i+1)·side/cells⌉."""
    side = values.shape[axis]
    if side == cells:
        return values
    if side % cells == 0:
        split = (*values.shape[:axis], cells, side // cells, *values.shape[axis + 1 :])
        return values.reshape(split).mean(axis + 1)
    spans = [slice(i * side // cells, -(-(i + 1) * side // cells)) for i in range(cells)]
    return xp.stack([values[(slice(None),) * axis + (span,)].mean(axis) for span in spans], axis)


def reduce_tokens(xp: Any, tokens: Any, mask: Any, last: bool) -> Any:
    """The mean or the last of the real tokens: (n, tokens, d) to (n, d)."""
    length = tokens.shape[1]
    # A model may cut off padding that all the samples share. Any other length is not the mask's.
    if mask is None or mask.shape[1] < length or mask[:, length:].any():
        return tokens[:, -1] if last else tokens.mean(1)
    mask = mask[:, :length]
    if last:
        mask = mask & (mask.cumsum(1) == mask.sum(1)[:, None])
    with np.errstate(invalid="ignore"):
        totals = (tokens * mask[:, :, None]).sum(1)
    if xp.isnan(totals).any():  # `where` takes longer than a product, but silences NaN at padding.
        totals = xp.where(mask[:, :, None], tokens, 0).sum(1)
    return totals / mask.sum(1).clip(1)[:, None]


def gaps(expected: np.ndarray, found: np.ndarray, least: float = 0) -> np.ndarray:
    """Each row's distance, as a share of the usual length of the `expected` rows or of `least`."""
    length = np.median(np.linalg.norm(expected, axis=1)) or np.abs(expected).max(initial=1e-30)
    distances = np.linalg.norm(found - expected, axis=1) / max(length, least)
    return np.where(np.isfinite(distances), distances, np.inf)


def gap(expected: np.ndarray, found: np.ndarray) -> float:
    """`gaps`, with all finite values of `expected`, which is (n, d), as one row."""
    finite = np.isfinite(expected)
    # One or two scores can be near zero by chance, and are rounded like any others.
    least = 0.1 * np.sqrt(finite.sum()) if expected.shape[1] <= 2 else 0
    return float(gaps(expected[finite][None].astype(np.float64), found[finite][None], least)[0])
