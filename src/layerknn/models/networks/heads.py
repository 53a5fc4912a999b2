"""Finds the class scores among a model's outputs."""

import re
from collections.abc import Collection

from layerknn.core.errors import ArgumentError, Option, some
from layerknn.models.networks.trace import Spot, Trace

MOST_CANDIDATES = 16
_SCORES = re.compile(r"logit|score|prob|pred|class", re.IGNORECASE)
_OTHERS = re.compile(r"aux|hidden|emb|feat|pool|latent|proj|recon|loss", re.IGNORECASE)


def named(trace: Trace, output: str | int) -> str:
    """The output that the user means by a key, a position or the name of the layer giving it."""
    names, wanted = list(trace.outputs), str(output)
    heads = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if wanted not in names and re.fullmatch(r"-?[0-9]+", wanted):
        wanted = heads[int(wanted)] if -len(heads) <= int(wanted) < len(heads) else wanted
    if wanted not in names and (layer := trace.spots.get(wanted)):
        same = (name for name, spot in trace.outputs.items() if _same(spot, layer))
        wanted = next(same, wanted)
    if wanted not in _usable(trace):
        raise ArgumentError(
            "The model has no floating-point output with one row per sample for ",
            Option("output", str(output)),
            f". It returns {listed(trace, names)}.",
        )
    return wanted


def ranked(trace: Trace, inputs: Collection[tuple[int, ...]], classes: int | None) -> list[str]:
    """The outputs that could be the scores, the likeliest first, by their names and shapes.

    `inputs` are the shapes of one sample's inputs. If no output is a vector, it is the first.
    """
    usable = _usable(trace)
    if not usable:
        raise ArgumentError(
            "The model must return floating-point scores with one row per sample, such as "
            "logits. Leave out any final argmax or loss."
        )
    spots = {name: trace.outputs[name] for name in usable}
    vectors = [name for name in usable if spots[name].is_vector or name == "logits"]

    def doubts(name: str) -> tuple[bool, ...]:
        spot = spots[name]
        return (
            name != "logits",
            classes not in (None, max(spot.size, 2)),
            bool(_OTHERS.search(name)) and len({s.origin.weighted for s in spots.values()}) > 1,
            not _SCORES.search(name),
            _feeds_a_head(
                spot, [s for s in spots.values() if s.is_vector and s.shape not in inputs]
            ),
            spot.shape in inputs,
            spot.origin.ending == "activation",
            # An auxiliary head has the main one's shape, and branches off earlier.
            any(spots[x].shape == spot.shape and depth(spots[x]) > depth(spot) for x in vectors),
        )

    return sorted(vectors, key=doubts)[:MOST_CANDIDATES] or usable[:1]


def rivals(trace: Trace, names: list[str]) -> list[str]:
    """Those of the `ranked` outputs that only labels can tell from the first."""
    best = trace.outputs[names[0]]
    if names[0] == "logits":
        return []
    # The probabilities beside the logits say the same.
    return [x for x in names[1:] if trace.outputs[x].origin.weighted != best.origin.weighted]


def plausible(trace: Trace, best: str, other: str) -> bool:
    """Whether nothing but its place speaks against the output `other`, and for `best`."""
    ours, theirs = trace.outputs[best], trace.outputs[other]
    return not (
        bool(_OTHERS.search(other)) > bool(_OTHERS.search(best))
        or bool(_SCORES.search(other)) < bool(_SCORES.search(best))
        or _feeds_a_head(theirs, [ours])
        or theirs.origin.ending == "activation" != ours.origin.ending
        or (theirs.shape == ours.shape and depth(theirs) < depth(ours))
    )


def looks_like_features(name: str, spot: Spot) -> bool:
    """Whether an output's name or last operation is that of a hidden layer."""
    by_name = _OTHERS.search(name) and not _SCORES.search(name)
    return bool(by_name) or spot.origin.ending == "activation"


def depth(spot: Spot) -> int:
    """The number of multiplications by weights before it."""
    return spot.origin.weighted.bit_count()


def listed(trace: Trace, names: Collection[str]) -> str:
    """Some outputs with one sample's shapes, for a message."""
    if list(names) == [""]:
        return "a single tensor"
    shapes = {x: trace.outputs[x].shape for x in names if trace.outputs[x].batch_axis is not None}
    shown = [f"{some([name])} of shape {shape or (1,)}" for name, shape in shapes.items()]
    return ", ".join(shown[:8]) or "none"


def _usable(trace: Trace) -> list[str]:
    return [name for name, spot in trace.outputs.items() if spot.batch_axis is not None]


def _feeds_a_head(spot: Spot, others: Collection[Spot]) -> bool:
    return any(
        spot.origin.leads_to(x.origin) and x.origin.weights_since(spot.origin) for x in others
    )


def _same(one: Spot, other: Spot) -> bool:
    return (one.origin.steps, one.full_shape) == (other.origin.steps, other.full_shape)
