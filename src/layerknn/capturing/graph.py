"""Finds the main path of a model that is a flat graph, with no tree of modules to go by."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from layerknn.capturing.trace import Call, Role, Spot


@dataclass(frozen=True)
class Node:
    """An operation, with the keys of the tensors that it reads and its float results by key."""

    role: Role
    inputs: Sequence[Hashable]
    outputs: Mapping[Hashable, Spot]


def main_path(nodes: Sequence[Node], start: Hashable, end: Hashable) -> list[Call]:
    """The tensors that everything passes through from the input `start` to the output `end`.

    The nodes between two of them, such as a residual block, count as one call. Masks and position
    tables go around every block, so only features count: tensors that come from `start` or from a
    step with a batch axis.
    """
    last_use = {key: index for index, node in enumerate(nodes) for key in node.inputs}
    last_use[end] = len(nodes)
    live = {start}
    calls = []
    roles: set[Role] = set()
    for index, node in enumerate(nodes):
        per_sample = {key: s for key, s in node.outputs.items() if s.batch_axis is not None}
        if live.isdisjoint(node.inputs) and not (node.role == "step" and per_sample):
            continue
        roles.add(node.role)
        live = {key for key in live | set(node.outputs) if last_use.get(key, index) > index}
        if len(live) == 1 and live <= set(per_sample):
            role: Role = "step" if "step" in roles else "finish" if "finish" in roles else "relay"
            calls.append(Call(per_sample[next(iter(live))], role))
            roles.clear()
    return calls
