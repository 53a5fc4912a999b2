"""Finds the main path of a model that is a flat graph, with no tree of modules to go by."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from layerknn.models.networks.flow import Origin
from layerknn.models.networks.trace import Call, Role, Spot


@dataclass(frozen=True)
class Node:
    """An operation.

    Attributes:
        inputs: The keys of the tensors that it reads.
        outputs: Its float results by key.
        carried: The keys of its results that hold features but cannot be layers, such as the
            integers inside a quantised layer.
        given: Its first input, if that is no node's output but has a name to capture it by.
    """

    role: Role
    inputs: Sequence[Hashable]
    outputs: Mapping[Hashable, Spot]
    origin: Origin
    carried: Sequence[Hashable] = ()
    given: Spot | None = None


def main_path(nodes: Sequence[Node], start: Hashable, end: Hashable, scores: Origin) -> list[Call]:
    """The tensors that everything passes through from the input `start` to the output `end`.

    The nodes between two of them, such as a residual block, count as one call. Masks and position
    tables go around every block, so only features count: tensors that come from `start` or from a
    step with a batch axis. Other heads, which do not lead to the `scores`, are left out.
    """
    stop = max((i + 1 for i, node in enumerate(nodes) if end in node.outputs), default=None)
    nodes = [node for node in nodes[:stop] if node.origin.leads_to(scores)]
    last_use = {key: index for index, node in enumerate(nodes) for key in node.inputs}
    last_use[end] = len(nodes)
    live = {start}
    calls = []
    roles: set[Role] = set()
    for index, node in enumerate(nodes):
        per_sample = {key: s for key, s in node.outputs.items() if s.batch_axis is not None}
        begins = node.role == "step" and (per_sample or node.carried)
        if live.isdisjoint(node.inputs) and not begins:
            continue
        given = None if roles else node.given
        roles.add(node.role)
        made = {*node.outputs, *node.carried}
        live = {key for key in live | made if last_use.get(key, index) > index}
        if len(live) == 1 and live <= set(per_sample):
            role: Role = "step" if "step" in roles else "finish" if "finish" in roles else "relay"
            calls.append(Call(per_sample[next(iter(live))], role, given))
            roles.clear()
    return calls
