"""The layers' tables."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.layers.profile import LayerProfile, LayerSummary
from unstall.report import cells
from unstall.report.document import Cell, Label, Paragraph, Row, Section, Table
from unstall.wording import counted, milliseconds, percent

TOP_SHOWN = 8
TYPES_SHOWN = 10
TREE_ROWS = 80
_PROBE_LABELS = {"first_block": "first block", "blocks": "all blocks", "head": "logits and loss"}


def slowest_layers(profile: LayerProfile) -> Section:
    step_ms = profile.forward.step_ms + (profile.backward.step_ms if profile.backward else 0)
    rows = [
        (
            *(layer.name, _type(layer), *_passes(layer.own_forward_ms, layer.own_backward_ms)),
            cells.percent(_own_ms(layer) / step_ms if step_ms else None),
        )
        for layer in sorted(profile.tree, key=_own_ms, reverse=True)[:TOP_SHOWN]
    ]
    accounts = (
        f"{percent(each.accounted)} of {name} ({milliseconds(each.layers_ms)} of {milliseconds(each.step_ms)})"
        for name, each in (("forward", profile.forward), ("backward", profile.backward))
        if each
    )
    if profile.cost_ms is None:
        cost = "What profiling cost is unknown: no other step was like the profiled ones."
    else:
        a_step = milliseconds(profile.cost_ms)
        cost = f"Profiling cost {a_step} a profiled step, {percent(profile.cost_share)} of the loop."
    table = Table(["layer", "type", "forward", "backward", "share"], rows)
    title = f"Slowest layers (own time in a step, from {counted(profile.steps, 'profiled step')})"
    return Section(title, [table, Paragraph(f"Layers account for {' and '.join(accounts)}."), Paragraph(cost)])


def layer_sections(profile: LayerProfile) -> Iterator[Section]:
    yield slowest_layers(profile)
    if profile.probes:
        parts = [
            (_PROBE_LABELS.get(name, name), *_passes(part.forward_ms, part.forward_backward_ms))
            for name, part in profile.probes.items()
        ]
        yield Section("Language model", [Table(["part", "forward", "with backward"], parts)])
    types = [
        (each.type, cells.amount(each.modules), cells.amount(each.calls), *_passes(each.forward_ms, each.backward_ms))
        for each in profile.types[:TYPES_SHOWN]
    ]
    yield Section("Layers by type (own time)", [Table(["type", "modules", "calls", "forward", "backward"], types)])
    yield _tree(profile)


def _tree(profile: LayerProfile) -> Section:
    deepest = depth = max(layer.depth for layer in profile.tree)
    while depth > 1 and sum(layer.depth <= depth for layer in profile.tree) > TREE_ROWS:
        depth -= 1
    rows = [_tree_row(layer) for layer in profile.tree if layer.depth <= depth]
    outside = _passes(profile.forward.outside_ms, profile.backward.outside_ms if profile.backward else None)
    rows.append(("(in no module)", "", *outside, "", "", "", ""))
    headers = ["layer", "calls", "forward", "backward", "own, both", "output", "its size", "parameters"]
    title = "Layers" + (f" (to depth {depth} of {deepest}; --json has all)" if depth < deepest else "")
    return Section(title, [Table(headers, rows)])


def _tree_row(layer: LayerSummary) -> Row:
    name = "  " * layer.depth + layer.name.removeprefix(f"{layer.parent}.")
    return (
        Label(f"{name} {_type(layer)}", f"{layer.name} {_type(layer)}") if layer.depth or layer.compiled else name,
        cells.amount(layer.calls),
        *_passes(layer.forward_ms, layer.backward_ms),
        "" if layer.is_leaf else cells.milliseconds(_own_ms(layer)),
        Cell(_shape(layer)),
        *(cells.size(nbytes) if nbytes else "" for nbytes in (layer.activation_bytes, layer.parameter_bytes)),
    )


def _own_ms(layer: LayerSummary) -> float:
    return layer.own_forward_ms + (layer.own_backward_ms or 0)


def _type(layer: LayerSummary) -> str:
    return layer.type + (" (compiled: one layer)" if layer.compiled else "")


def _passes(forward_ms: float | None, backward_ms: float | None) -> tuple[Cell, Cell]:
    return cells.milliseconds(forward_ms), cells.NOTHING if backward_ms is None else cells.milliseconds(backward_ms)


def _shape(layer: LayerSummary) -> str:
    if not layer.output_shapes:
        return ""
    first, *others = layer.output_shapes
    return ("x".join(map(str, first)) or "scalar") + (f" +{len(others)}" if others else "")
