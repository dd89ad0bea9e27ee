"""The time in each transform of a composed pipeline. It is recorded as a tag of the batch, whose count is seconds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unstall.timeline.loading import Batches
from unstall.timeline.table import Array

_TAG = re.compile(r"\x1f(?P<pipeline>.*)\x1f(?P<place>\d+(?:\.\d+)*)\x1f(?P<name>.*)", re.DOTALL)


@dataclass(frozen=True)
class TransformCost:
    pipeline: str  # the attribute or variable that holds it
    place: list[int]  # from 1; [2, 1] is the first transform inside the second, whose time includes it
    name: str
    batch_ms: float
    sample_ms: float | None
    share: float  # of the time that fetching a batch takes


def transform_tag(pipeline: str, place: Sequence[int], name: str) -> str:
    return f"\x1f{pipeline}\x1f{'.'.join(map(str, place))}\x1f{name}"


def is_transform(tag: str) -> bool:
    return _TAG.fullmatch(tag) is not None


def transform_costs(counts: Mapping[str, Array], batches: Batches) -> list[TransformCost]:
    """`counts` has each tag's count in each of `batches`."""
    fetch_s, samples = float((batches.end - batches.start).sum()), int(batches.samples.sum())
    costs = [
        TransformCost(
            pipeline=found["pipeline"],
            place=[int(number) for number in found["place"].split(".")],
            name=found["name"],
            batch_ms=1000 * seconds / len(batches),
            sample_ms=1000 * seconds / samples if samples else None,
            share=seconds / fetch_s,
        )
        for tag, count in counts.items()
        if (found := _TAG.fullmatch(tag)) and (seconds := float(count.sum())) and fetch_s
    ]
    return sorted(costs, key=lambda cost: (cost.pipeline, cost.place))
