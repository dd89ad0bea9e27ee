"""The dataflow graph of the model, with each node's costs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.layers.calls import layer_calls
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import place_in_group, ratio, sum_by, take
from unstall.timeline.facts import Layer

# These move no data.
_VIEWS = frozenset("View UnsafeView ReshapeAlias Expand Permute Transpose T Squeeze Unsqueeze Alias".split())  # noqa: SIM905


@dataclass(frozen=True)
class GraphNode:
    """One call of a leaf module, an operation between modules, or (the first) the input."""

    description: str
    forward_ms: float
    backward_ms: float
    activation_bytes: list[int]
    parameter_bytes: int  # trainable
    inputs: list[int]  # earlier nodes


def layer_graph(rank: Rank) -> list[GraphNode] | None:
    found = layer_calls(rank)
    graphs = [graph for graph in rank.timeline.layers.graphs if found and graph.step in found.steps.step]
    if found is None or not graphs or len(graphs[0].calls) < 2:
        return None
    graph, calls = graphs[0], found.calls
    own = np.flatnonzero(found.steps.step[calls.step] == graph.step)
    call = take(own, np.array(graph.calls), -1)
    # The same call in other steps is that module's with the same number.
    repeat = place_in_group(calls.step * len(found.layers) + calls.layer)
    keys, same = np.unique(repeat * len(found.layers) + calls.layer, return_inverse=True)
    # A module's own time is shared among the operations in it, by their sizes.
    weight = np.array([max(1, sum(sizes)) for sizes in graph.activations], dtype=float)
    weight[[operation in _VIEWS for operation in graph.operations]] = 1
    share = ratio(weight, take(sum_by(call, weight, len(calls)), call, 0))
    forward, backward = (
        take(found.typical(same, len(keys), seconds)[same], call, 0) * share * 1000
        for seconds in (calls.forward, calls.backward)
    )
    forward[0] = rank.in_loaders_s / max(1, len(rank.steps)) * 1000
    descriptions = [
        operation or _describe(found.layers[calls.layer[row]])
        for operation, row in zip(graph.operations, call, strict=True)
    ]
    columns = descriptions, forward.tolist(), backward.tolist(), graph.activations, graph.parameter_bytes, graph.inputs
    return [GraphNode(*values) for values in zip(*columns, strict=True)]


def _describe(layer: Layer) -> str:
    return f"{layer.type}({'compiled' if layer.compiled else layer.settings})"
