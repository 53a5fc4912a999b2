"""Reduces a layer's tensor to one vector per sample, on the device where it is.

`xp` is the array library, `numpy` or `torch`: only what both spell alike is used.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

from layerknn import checks
from layerknn.capturing.trace import Spot
from layerknn.errors import ArgumentError

POOLS = ("auto", "flatten")
METHODS = ("flatten", "grid", "mean", "last")
GRID_SIDE = 4
GRID_VALUES = 2_048


@dataclass(frozen=True)
class Layer:
    """How one layer becomes vectors.

    Attributes:
        shape: One sample's shape when the layer was chosen. Image sizes and lengths may vary.
        width: The number of values per vector.
        method: `flatten` keeps every value, `grid` averages a feature map over `grid` cells,
            `mean` averages the tokens that are not padding, and `last` takes the last of those.
    """

    name: str
    shape: tuple[int, ...]
    width: int
    method: str
    batch_axis: int
    channels_first: bool
    grid: tuple[int, ...]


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
    return Layer(spot.name, shape, width, method, spot.batch_axis or 0, spot.channels_first, grid)


def pooled(xp: Any, values: Any, layer: Layer, count: int, mask: Any = None) -> Any:
    """Vectors of shape (count, width), which may be a view of the float32 tensor `values`.

    `mask` has shape (count, tokens) and is false at padding.
    """
    if count == 1 and values.ndim <= len(layer.shape) and prod(values.shape) == prod(layer.shape):
        values = values.reshape(1, *layer.shape)  # The model squeezed the batch axis away.
    elif values.ndim == len(layer.shape) + 1 and values.shape[layer.batch_axis] == count:
        values = xp.moveaxis(values, layer.batch_axis, 0)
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
        values = reduce_tokens(xp, tokens, mask, last=layer.method == "last")
    if checks.width(values) != layer.width:
        raise ArgumentError(
            f'Layer "{layer.name}" has {checks.width(values):,} values per sample here and had '
            f'{layer.width:,} before. Give inputs of one size, or use pool="auto" if they vary.'
        )
    return values.reshape(count, layer.width)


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
    # `where`, unlike a product, also silences NaN at the padding.
    return xp.where(mask[:, :, None], tokens, 0).sum(1) / mask.sum(1).clip(1)[:, None]
