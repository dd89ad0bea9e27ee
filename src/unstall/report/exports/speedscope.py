"""Stacks for speedscope: lost time first, then all that each training process and its workers did."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import lost_stacks
from unstall.report.files import write_text
from unstall.report.labels import category_label, place_of
from unstall.timeline.arrays import stretches
from unstall.timeline.model import MAIN
from unstall.timeline.stacks import Line, Stack

# Readers know the format by this name. Nothing fetches it.
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_Samples = Iterable[tuple[Stack, float]]


def write(job: Job, out: Path) -> list[Path]:
    frames: dict[Line, int] = {}

    def profile(name: str, samples: _Samples) -> dict[str, object]:
        kept = [(stack, seconds) for stack, seconds in samples if stack]
        stacks = [[frames.setdefault(line, len(frames)) for line in reversed(stack)] for stack, _ in kept]
        weights = [round(seconds, 9) for _, seconds in kept]
        extent = {"unit": "seconds", "startValue": 0, "endValue": sum(weights)}
        return {"type": "sampled", "name": name, **extent, "samples": stacks, "weights": weights}

    profiles = [profile("lost time", _lost(job))] if job.is_timed else []
    for rank in job.detailed:
        of_rank = f"rank {rank.number} " if len(job.ranks) > 1 else ""
        profiles += [profile(f"{of_rank}trainer", _in_order(rank)), profile(f"{of_rank}workers", _workers(rank))]
    document = {
        "$schema": _SCHEMA,
        "name": Path(job.name).name,
        "exporter": "unstall",
        "shared": {"frames": [_frame(line) for line in frames]},
        "profiles": [each for each in profiles if each["samples"]] or profiles[:1],
    }
    write_text(out, json.dumps(document, separators=(",", ":"), allow_nan=False))
    return [out]


def _frame(line: Line) -> dict[str, object]:
    if not line.line and not line.source and line.file == line.function:
        return {"name": line.function}
    return {"name": f"{line.function} ({place_of(line)})", "file": line.file, "line": line.line}


def _lost(job: Job) -> Iterator[tuple[Stack, float]]:
    for category, stacks in lost_stacks(job.detailed).items():
        root = Line(category_label(category), 0, category_label(category))
        yield from (((*stack, root), seconds) for stack, seconds in stacks.items())


def _in_order(rank: Rank) -> Iterator[tuple[Stack, float]]:
    samples = rank.stacks.samples
    samples = samples[(samples.process == MAIN) & (samples.time >= rank.start) & (samples.time <= rank.end)]
    if len(samples):
        first, _ = stretches(samples.stack)
        stacks = map(rank.stacks.stack, samples.stack[first].tolist())
        yield from zip(stacks, np.add.reduceat(samples.weight, first).tolist(), strict=True)


def _workers(rank: Rank) -> Iterator[tuple[Stack, float]]:
    samples = rank.stacks.samples[rank.stacks.samples.process != MAIN]
    profile = rank.stacks.profile(samples, samples.weight, float(samples.weight.sum()))
    return ((stack, sum(states)) for stack, states in profile.seconds.items())
