"""The layers' tables."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.layers.profile import LayerProfile, LayerSummary
from unstall.report.console import heading, indented, table
from unstall.wording import amount, counted, milliseconds, percent, size

TOP_SHOWN = 8
TYPES_SHOWN = 10
TREE_ROWS = 80
_PROBE_LABELS = {"first_block": "first block", "blocks": "all blocks", "head": "logits and loss"}


def top_layers(profile: LayerProfile) -> Iterator[RenderableType]:
    yield from heading(f"Slowest layers (own time in a step, from {counted(profile.steps, 'probed step')})")
    step_ms = profile.forward.step_ms + (profile.backward.step_ms if profile.backward else 0)
    rows = [
        (
            *(layer.name, _type(layer), milliseconds(layer.own_forward_ms), _backward(layer.own_backward_ms)),
            percent(_own_ms(layer) / step_ms if step_ms else None),
        )
        for layer in sorted(profile.tree, key=_own_ms, reverse=True)[:TOP_SHOWN]
    ]
    yield table(["layer", "type", "forward", "backward", "share"], rows, left=(0, 1))
    passes = {"forward": profile.forward, "backward": profile.backward}
    accounts = (
        f"{percent(each.accounted)} of {name} ({milliseconds(each.layers_ms)} of {milliseconds(each.step_ms)})"
        for name, each in passes.items()
        if each
    )
    yield indented(f"Layers account for {' and '.join(accounts)}.")
    if profile.cost_ms is None:
        yield indented("What probing cost is unknown: no other step was like the probed ones.")
    else:
        cost = f"{milliseconds(profile.cost_ms)} a probed step, {percent(profile.cost_share)} of the loop"
        yield indented(f"Probing cost {cost}.")


def layer_details(profile: LayerProfile) -> Iterator[RenderableType]:
    if profile.probes:
        yield from heading("Language model")
        parts = [
            (_PROBE_LABELS.get(name, name), milliseconds(part.forward_ms), _backward(part.forward_backward_ms))
            for name, part in profile.probes.items()
        ]
        yield table(["part", "forward", "with backward"], parts)
    yield from heading("Layers by type (own time)")
    types = [
        (each.type, f"{each.modules:,}", amount(each.calls), milliseconds(each.forward_ms), _backward(each.backward_ms))
        for each in profile.types[:TYPES_SHOWN]
    ]
    yield table(["type", "modules", "calls", "forward", "backward"], types)
    yield from _tree(profile)


def _tree(profile: LayerProfile) -> Iterator[RenderableType]:
    deepest = depth = max(layer.depth for layer in profile.tree)
    while depth > 1 and sum(layer.depth <= depth for layer in profile.tree) > TREE_ROWS:
        depth -= 1
    yield from heading("Layers" + (f" (to depth {depth} of {deepest}; --json has all)" if depth < deepest else ""))
    rows = [
        (
            "  " * layer.depth
            + layer.name.removeprefix(f"{layer.parent}.")
            + (f" {_type(layer)}" * bool(layer.depth or layer.compiled)),
            amount(layer.calls),
            *(milliseconds(layer.forward_ms), _backward(layer.backward_ms)),
            "" if layer.is_leaf else milliseconds(_own_ms(layer)),
            _shape(layer),
            *(size(nbytes) if nbytes else "" for nbytes in (layer.activation_bytes, layer.parameter_bytes)),
        )
        for layer in profile.tree
        if layer.depth <= depth
    ]
    outside = profile.forward.outside_ms, profile.backward.outside_ms if profile.backward else None
    rows.append(("(in no module)", "", milliseconds(outside[0]), _backward(outside[1]), "", "", "", ""))
    yield table(["layer", "calls", "forward", "backward", "own, both", "output", "its size", "parameters"], rows)


def _own_ms(layer: LayerSummary) -> float:
    return layer.own_forward_ms + (layer.own_backward_ms or 0)


def _type(layer: LayerSummary) -> str:
    return layer.type + (" (compiled: one layer)" if layer.compiled else "")


def _backward(value: float | None) -> str:
    return "-" if value is None else milliseconds(value)


def _shape(layer: LayerSummary) -> str:
    if not layer.output_shapes:
        return ""
    first, *others = layer.output_shapes
    return ("x".join(map(str, first)) or "scalar") + (f" +{len(others)}" if others else "")
