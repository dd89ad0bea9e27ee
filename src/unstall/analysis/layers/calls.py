"""The module calls of a rank's profiled steps."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank
from unstall.timeline.arrays import sum_by
from unstall.timeline.facts import Layer
from unstall.timeline.joins import find
from unstall.timeline.layers import LayerSteps, ModuleCalls
from unstall.timeline.table import Array


@dataclass(frozen=True)
class LayerCalls:
    """Of the steps that trained; with none, of those that evaluated."""

    layers: list[Layer]  # in the order of their first calls
    names: list[str]
    steps: LayerSteps
    calls: ModuleCalls  # `step`, `layer` and `parent` (-1 for a root) are rows of `steps`, `layers` and `calls`

    @property
    def trained(self) -> bool:
        return bool(self.steps.trained.any())

    def typical(self, group: Array, groups: int, values: Array) -> Array:
        """Each group's sum in a step: its median over the steps that have the group, times the share that do."""
        cell, shape = group * len(self.steps) + self.calls.step, (groups, len(self.steps))
        present = np.bincount(cell, minlength=groups * len(self.steps)).reshape(shape) > 0
        sums = np.where(present, sum_by(cell, values, groups * len(self.steps)).reshape(shape), np.nan)
        return np.nanmedian(sums, axis=1) * present.mean(axis=1)  # type: ignore[no-any-return]


def layer_calls(rank: Rank) -> LayerCalls | None:
    recorded = rank.timeline.layers
    steps, calls, noted = recorded.steps, recorded.calls, {layer.id: layer for layer in recorded.layers}
    # A step of which records are missing is left out.
    is_whole = sum_by(find(steps.step, calls.step), np.isin(calls.layer, list(noted)), len(steps)) == steps.calls
    steps = steps[is_whole & (steps.trained | ~steps.trained[is_whole].any())]
    if not len(steps) or not rank.is_timed:
        return None
    calls = calls[np.isin(calls.step, steps.step)]
    ids, firsts = np.unique(calls.layer, return_index=True)
    ids = ids[np.argsort(firsts)]
    parent = np.where(calls.parent < 0, -1, calls.parent + np.searchsorted(calls.step, calls.step))
    calls = calls.replace(step=find(steps.step, calls.step), layer=find(ids, calls.layer), parent=parent)
    layers = [noted[number] for number in ids.tolist()]
    return LayerCalls(layers, _names(layers), steps, calls)


def _names(layers: list[Layer]) -> list[str]:
    """As in `named_modules()`. Where several models have modules, each one's class goes in front."""
    roots, seen = {}, Counter[str]()
    for layer in layers:
        if not layer.path:
            seen[layer.type] += 1
            roots[layer.root] = layer.type + (f"#{seen[layer.type]}" if seen[layer.type] > 1 else "")
    models = {layer.root for layer in layers if layer.path and layer.parameter_bytes}
    bare = models if len(models) == 1 else set()
    return [
        layer.path if layer.path and layer.root in bare else f"{roots[layer.root]}.{layer.path}".rstrip(".")
        for layer in layers
    ]
