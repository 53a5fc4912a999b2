"""Chooses the layers to capture: the user's, or else the model's main stages.

Only layers that lead to the class scores count. A layer with a LoRA adapter is one layer, and a
quantised model has the stages of its float original. A ResNet gets `relu`, `maxpool`, `layer1` to
`layer4`, `avgpool` and `fc`. A transformer gets its embeddings, its blocks, what the head reads,
and the head. A recurrent network has its recurrent layer in place of the blocks.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, closest
from layerknn.models.networks.trace import INPUT, INPUTS, OUTPUT, LayerCall, Spot, TracedPass

MOST_STAGES = 12
# Position embeddings are the same for every sample.
_POSITIONS = re.compile(r"(wpe|rotary\w*|embed_positions|pos(ition)?_emb\w*)$")


def named_layers(trace: TracedPass, part: str, names: str | Iterable[str]) -> list[Spot]:
    """The layers called `names`, in execution order. The output `part` has the scores."""
    spots = {**trace.spots, OUTPUT: trace.outputs[part]}
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not 0 < len(wanted) <= checks.MAX_LAYERS or not all(isinstance(n, str) for n in wanted):
        raise ArgumentError(
            f"layers must be a list of 1 to {checks.MAX_LAYERS:,} layer names, or None for the "
            f"main stages, not {names!r:.80}."
        )
    known = [spot.name for spot in usable(trace, part) if not spot.name.endswith(INPUT)]
    for name in map(str, wanted):
        if name in trace.idle:
            problem = (
                f'Layer "{name}" never runs in a forward pass: it is unused, only holds other '
                "layers, or has its weights used directly"
            )
        elif name not in spots:
            problem = f'The model has no layer "{name}"'
        elif spots[name].batch_axis is None:
            problem = f'Layer "{name}" gives no floating-point tensor with one entry per sample'
        else:
            continue
        raise ArgumentError(f"{problem}. The closest names to use are {closest(name, known)}.")
    return [spot for name, spot in spots.items() if name in wanted]


def usable(trace: TracedPass, part: str) -> list[Spot]:
    """Every tensor that has one entry per sample, in execution order."""
    spots = (*trace.spots.values(), trace.outputs[part])
    return [spot for spot in spots if spot.batch_axis is not None]


def main_stages(trace: TracedPass, part: str, frames: bool = True) -> list[Spot]:
    """About a dozen stages at most, ending with the penultimate layer and the output `part`.

    `frames` says whether tensors with frames folded into the batch count.
    """
    calls = list(_prune(trace.path(part), frames, trace.masked))
    stages = _merge(_split(calls, sum(map(_steps, calls)), last=True))
    spots: list[Spot] = []
    for stage in stages:
        # Pooling or token selection written as a function shows only in the next layer's input.
        given, before = stage.input, spots[-1] if spots else None
        if given and given.batch_axis is not None and given.frames == stage.output.frames:
            if stage is stages[-1]:
                is_new = _is_penultimate(before, given)
            else:
                has_room = len(stages) <= MOST_STAGES // 2
                is_new = before is not None and has_room and _reduces(before, given)
            spots += [given] if is_new or (before and given.last_token) else []
        spots.append(stage.output)
    output = trace.outputs[part]
    if not spots or not _stands_for(spots[-1], output):
        spots.append(output)
    return _thin(spots[:-2], MOST_STAGES - 2) + spots[-2:]


def lacks_penultimate(spots: Sequence[Spot]) -> bool:
    """Whether more than a head lies between the last of these main stages and the output."""
    return spots[-1].name == OUTPUT and spots[-1].lineage.weights_since(spots[-2].lineage) > 1


def _stands_for(spot: Spot, output: Spot) -> bool:
    same_size = spot.size == output.size and spot.frames == 1
    return spot.last_token or (same_size and not output.lineage.weights_since(spot.lineage))


def _is_penultimate(before: Spot | None, given: Spot) -> bool:
    """Whether what the head is `given` differs from the stage before, as two towers' sum does."""
    if before is None:
        return given.lineage.steps > INPUTS.steps
    return _reduces(before, given) or given.lineage.weights_since(before.lineage) > 0


def _reduces(before: Spot, after: Spot) -> bool:
    pools = (before.channels_first and after.size < before.size) or after.frames < before.frames
    return pools or (after.is_vector and after.size != before.size)


def _prune(calls: Iterable[LayerCall], frames: bool, masked: bool) -> Iterator[LayerCall]:
    """The calls that say something about each sample."""
    for call in calls:
        spot = call.output
        if _POSITIONS.search(spot.name):
            continue
        # What a residual block folds into the batch is its attention's heads or windows.
        is_block = call.input is not None and call.input.full_shape == spot.full_shape
        in_block = is_block and spot.frames == 1 and not call.sequential
        children = list(_prune(call.children, frames and not in_block, masked))
        # Under a mask, rows of vectors may be the real tokens alone, so their number varies.
        counts = spot.frames == 1 or (frames and not (masked and len(spot.shape) == 1))
        if spot.batch_axis is None or not counts:
            yield from children
        else:
            yield replace(call, children=children)


def _steps(call: LayerCall) -> int:
    return sum(map(_steps, call.children)) or int(call.role == "step")


def _split(calls: Sequence[LayerCall], total: int, last: bool) -> Iterator[LayerCall]:
    """Opens the head, whatever holds most of the `total` steps, and a small model's groups."""
    head = max((i for i, call in enumerate(calls) if _steps(call)), default=None) if last else None
    for i, call in enumerate(calls):
        if any(map(_steps, call.children)) and _opens(call, total, i == head):
            yield from _split(call.children, total, last=i == head)
        else:
            yield call


def _opens(call: LayerCall, total: int, is_head: bool) -> bool:
    steps, children = _steps(call), call.children
    # Residual blocks keep their input's shape, and embeddings have no float input.
    given = call.input.shape if call.input else ()
    is_unit = not call.sequential and given in ((), call.output.shape)
    if is_head:
        return steps > 1 or children[0].role == "finish"
    if is_unit:
        is_block = _is_numbered(call) and not any(map(_is_numbered, children))
        return steps > max(total / 2, 1) and not is_block
    # A group that ends by flattening would hide the layout that pooling needs.
    flattens = children[-1].role == "relay" and children[-1].output.is_vector
    return flattens or (steps > 1 and (steps > total / 2 or total <= MOST_STAGES))


def _is_numbered(call: LayerCall) -> bool:
    return call.output.name.rpartition(".")[2].isdigit()


def _merge(calls: Iterable[LayerCall]) -> list[LayerCall]:
    """Takes each step after its activation and normalisation, and skips mere relays."""
    stages: list[LayerCall] = []
    for call in calls:
        previous = stages[-1] if stages else None
        if _steps(call):
            stages.append(call)
        elif previous is None:
            continue
        elif call.output.size != previous.output.size:
            if call.output.size < previous.output.size or call.output.is_vector:
                stages.append(replace(call, input=None))
        elif call.output.frames < previous.output.frames:
            stages.append(replace(call, input=None))
        elif call.role == "finish" and call.output.shape == previous.output.shape:
            # A block's own output says more than the normalisation that follows a stack of them.
            is_block = _steps(previous) > 1 and not call.output.is_vector
            stages[-1] = previous if is_block else replace(previous, output=call.output)
    return stages


def _thin(spots: list[Spot], most: int) -> list[Spot]:
    """At most `most`, evenly spread, with priority for the last layer of each shape."""
    ends = [
        i for i, spot in enumerate(spots) if [s.shape for s in spots[i + 1 : i + 2]] != [spot.shape]
    ]
    kept = _spread(ends, most)
    kept += _spread([i for i in range(len(spots)) if i not in ends], most - len(kept))
    return [spots[i] for i in sorted(kept)]


def _spread(values: list[int], most: int) -> list[int]:
    picks = np.linspace(len(values) - 1, 0, min(most, len(values)))
    return [values[round(pick)] for pick in picks]
