"""The coarse parts of a language model: embedding, first block, all blocks, and logits with loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from unstall.capture.layers.step import OUTSIDE, Call, ProfiledStep


def find_parts(step: ProfiledStep, named: Mapping[str, str]) -> dict[str, list[range]]:
    """Each part's segments. Nothing, unless the model has an embedding before a run of blocks, or parts are `named`."""
    parts: dict[str, list[range]] = defaultdict(list)
    for calls, end in _passes(step):
        for name, segments in _parts_of_pass(calls, end, named):
            parts[name].append(segments)
    return parts


def _passes(step: ProfiledStep) -> Iterator[tuple[list[Call], int]]:
    """With micro-batches, the model's first module comes round again. Each pass is given with its end."""
    calls: list[Call] = []
    for call in step.calls:
        if calls and call.parent == OUTSIDE and call.layer is calls[0].layer:
            yield calls, call.first
            calls = []
        calls.append(call)
    yield calls, len(step.segments)


def _parts_of_pass(calls: list[Call], end: int, named: Mapping[str, str]) -> Iterator[tuple[str, range]]:
    blocks = _named(calls, named["blocks"], members=True) if "blocks" in named else _blocks(calls)
    embeddings = [
        call for call in calls if blocks and call.end <= blocks[0].first and "Embedding" in call.layer.classes
    ]
    if not named and not embeddings:
        return
    if "embedding" in named:
        yield from (("embedding", range(call.first, call.end)) for call in _named(calls, named["embedding"]))
    elif blocks:
        yield "embedding", range((embeddings or calls)[0].first, blocks[0].first)
    yield from (("first_block", range(call.first, call.end)) for call in blocks[:1])
    yield from (("blocks", range(call.first, call.end)) for call in blocks)
    if "head" in named:
        yield from (("head", range(call.first, end)) for call in _named(calls, named["head"])[:1])
    elif blocks:
        yield "head", range(blocks[-1].end, end)


def _named(calls: list[Call], name: str, members: bool = False) -> list[Call]:
    """`members` also takes the name of a list, for the modules in it. Wrappers' prefixes may be left off."""

    def matches(path: str) -> bool:
        return path == name or path.endswith(f".{name}")

    inside = [call for call in calls if members and matches(call.layer.path.rpartition(".")[0])]
    numbered = [call for call in inside if call.layer.path.rpartition(".")[2].isdigit()]
    return _outermost(numbered or [call for call in calls if matches(call.layer.path) or call.layer.type == name])


def _blocks(calls: list[Call]) -> list[Call]:
    """Numbered siblings of one class, made of other modules."""
    groups: dict[tuple[int, str, str], list[Call]] = defaultdict(list)
    for call in calls:
        layer = call.layer
        parent, _, place = layer.path.rpartition(".")
        if place.isdigit() and layer.has_modules and layer.parameter_bytes:
            groups[layer.root, parent, layer.type].append(call)
    runs = [group for group in groups.values() if len(group) > 1] or list(groups.values())
    return _outermost(sorted((call for run in runs for call in run), key=lambda call: call.first))


def _outermost(calls: list[Call]) -> list[Call]:
    kept: list[Call] = []
    for call in calls:
        if not kept or call.first >= kept[-1].end:
            kept.append(call)
    return kept
