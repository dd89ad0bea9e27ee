"""Where the model's own time goes. Field names are keys of `report --json`; times are those of a typical step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.devices.summary import phase_times
from unstall.analysis.layers.calls import LayerCalls, layer_calls
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import median, sum_by
from unstall.timeline.codes import PROBE_NAMES, Category
from unstall.timeline.table import Array

_MS = 1000


@dataclass(frozen=True)
class LayerSummary:
    """Summed over the module's calls in a step. With no backward pass, its times are None."""

    name: str
    type: str
    parent: str | None
    depth: int
    is_leaf: bool
    compiled: bool
    calls: float
    forward_ms: float  # with the modules that it calls
    backward_ms: float | None
    own_forward_ms: float
    own_backward_ms: float | None
    output_shapes: list[list[int]]  # of its first call
    activation_bytes: int
    parameter_bytes: int


@dataclass(frozen=True)
class TypeSummary:
    """Own times, so that the types add up."""

    type: str
    modules: int
    calls: float
    forward_ms: float
    backward_ms: float | None


@dataclass(frozen=True)
class PassAccount:
    layers_ms: float
    outside_ms: float  # in no module: a loss, or glue between models
    step_ms: float  # the whole pass, in the same steps
    accounted: float | None  # the layers' share of it
    unprobed_ms: float | None  # the whole pass, in the other steps


@dataclass(frozen=True)
class ProbeSummary:
    forward_ms: float
    forward_backward_ms: float | None


@dataclass(frozen=True)
class LayerProfile:
    rank: int
    steps: int
    forward: PassAccount
    backward: PassAccount | None
    cost_ms: float | None  # added to a probed step
    cost_share: float | None  # of the loop
    tree: list[LayerSummary]  # each module before those that it calls
    types: list[TypeSummary]
    probes: dict[str, ProbeSummary]


def profile_layers(rank: Rank) -> LayerProfile | None:
    found = layer_calls(rank)
    if found is None:
        return None
    tree = _tree(found)
    forward, backward = _accounts(rank, found)
    every_probe = len(rank.timeline.layers.steps)
    cost = None
    if forward.unprobed_ms is not None:
        slowing = sum(each.step_ms - (each.unprobed_ms or 0) for each in (forward, backward))
        bookkeeping = rank.steps.profiling[rank.steps.profiling > 0]
        cost = max(0.0, slowing) + (median(bookkeeping) or 0) * len(bookkeeping) / every_probe * _MS
    share = None if cost is None else cost / _MS * every_probe / rank.loop_s
    return LayerProfile(
        *(rank.number, len(found.steps), forward, backward if found.trained else None, cost, share),
        *(tree, _types(tree), _probes(rank, found)),
    )


def _tree(found: LayerCalls) -> list[LayerSummary]:
    calls, count = found.calls, len(found.layers)
    depth, is_outermost = _ancestry(found)

    def typical(values: Array) -> list[float]:
        return found.typical(calls.layer, count, values).tolist()  # type: ignore[no-any-return]

    def with_children(own: Array) -> Array:
        total = own.copy()
        for level in range(int(depth.max()), 0, -1):
            total += sum_by(calls.parent[depth == level], total[depth == level], len(calls))
        return total * is_outermost

    forward, own_forward = (typical(times * _MS) for times in (with_children(calls.forward), calls.forward))
    backward, own_backward = (typical(times * _MS) for times in (with_children(calls.backward), calls.backward))
    fetched, nbytes = typical(np.ones(len(calls))), typical(calls.nbytes)
    firsts = np.unique(calls.layer, return_index=True)[1]
    callers = set(calls.layer[calls.parent[calls.parent >= 0]].tolist())
    children: dict[int, list[int]] = defaultdict(list)
    for row, parent in enumerate(calls.parent[firsts].tolist()):
        children[int(calls.layer[parent]) if parent >= 0 else -1].append(row)

    def below(parent: int, level: int) -> Iterator[LayerSummary]:
        for row in children[parent]:
            layer = found.layers[row]
            yield LayerSummary(
                name=found.names[row],
                type=layer.type,
                parent=found.names[parent] if level else None,
                depth=level,
                is_leaf=row not in callers,
                compiled=layer.compiled,
                calls=fetched[row],
                forward_ms=forward[row],
                backward_ms=backward[row] if found.trained else None,
                own_forward_ms=own_forward[row],
                own_backward_ms=own_backward[row] if found.trained else None,
                output_shapes=layer.shapes,
                activation_bytes=round(nbytes[row]),
                parameter_bytes=layer.parameter_bytes,
            )
            yield from below(row, level + 1)

    return list(below(-1, 0))


def _ancestry(found: LayerCalls) -> tuple[Array, Array]:
    """Each call's depth, and whether it is outside any other call of its own module."""
    calls = found.calls
    depth, is_outermost, above = np.zeros(len(calls), dtype=int), np.ones(len(calls), dtype=bool), calls.parent
    while (has_more := above >= 0).any():
        depth += has_more
        is_outermost &= ~has_more | (calls.layer[above] != calls.layer)
        above = np.where(has_more, calls.parent[above], -1)
    return depth, is_outermost


def _types(tree: list[LayerSummary]) -> list[TypeSummary]:
    by_type: dict[str, list[LayerSummary]] = defaultdict(list)
    for layer in tree:
        by_type[layer.type].append(layer)
    types = (
        TypeSummary(
            name,
            len(layers),
            sum(layer.calls for layer in layers),
            sum(layer.own_forward_ms for layer in layers),
            None if layers[0].own_backward_ms is None else sum(layer.own_backward_ms or 0 for layer in layers),
        )
        for name, layers in by_type.items()
    )
    return sorted(types, key=lambda each: -each.forward_ms - (each.backward_ms or 0))


def _accounts(rank: Rank, found: LayerCalls) -> Iterator[PassAccount]:
    """Against the phases' own times, which are taken apart from the layers'."""
    begins, phases = rank.timeline.steps.time, phase_times(rank)

    def step_at(instants: Array) -> Array:
        return np.searchsorted(begins, instants, side="right") - 1

    whole = {
        category: sum_by(step_at(phases.launched), phases.seconds * (phases.category == category), len(begins) + 1)
        for category in (Category.forward, Category.backward)
    }
    probed = step_at(found.steps.time)
    is_usual = (whole[Category.forward] > 0) & ((whole[Category.backward] > 0) == found.trained)
    is_usual[[0, *step_at(rank.timeline.profiled_steps.time)]] = False
    for category, seconds in whole.items():
        layers = sum_by(found.calls.step, getattr(found.calls, category.name), len(found.steps))
        outside, usual = getattr(found.steps, f"outside_{category.name}"), median(seconds[is_usual] * _MS)
        layers_ms, outside_ms, step_ms = (float(np.median(each)) * _MS for each in (layers, outside, seconds[probed]))
        yield PassAccount(layers_ms, outside_ms, step_ms, layers_ms / step_ms if step_ms else None, usual)


def _probes(rank: Rank, found: LayerCalls) -> dict[str, ProbeSummary]:
    rows = rank.timeline.layers.probes
    rows = rows[np.isin(rows.step, found.steps.step)]
    parts = {name: rows[rows.probe == number] for number, name in enumerate(PROBE_NAMES)}
    return {
        name: ProbeSummary(
            float(np.median(own.forward)) * _MS, median((own.forward + own.backward) * _MS) if found.trained else None
        )
        for name, own in parts.items()
        if len(own)
    }
