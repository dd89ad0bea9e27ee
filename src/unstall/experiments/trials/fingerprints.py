"""The fingerprints of one run: what each process's loaders delivered, and what its model was given."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from unstall.analysis.job import Job

SUFFIX = ".fingerprints"


class Content(NamedTuple):
    checksum: int  # of all but its floats
    projection: float  # of those, which rounding barely moves
    norm: float


class Sample(NamedTuple):
    content: Content
    key: int | None = None  # its index in a map-style dataset
    # If loading drew from global generators: their states before, with the keys of its batch.
    draws: tuple[int, ...] = ()


@dataclass
class Epoch:
    samples: list[Sample] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)
    ran_out: bool = False


@dataclass
class Loader:
    name: str
    is_trained_on: bool = True
    lengths: tuple[int | None, ...] = ()  # of its dataset and its sampler
    in_order: bool = True
    epochs: dict[int, Epoch] = field(default_factory=lambda: defaultdict(Epoch))


@dataclass
class Step:
    rows: list[Content]
    draws: tuple[int, ...] = ()  # since the step before
    losses: list[float] = field(default_factory=list)


@dataclass
class Process:
    loaders: dict[tuple[str, int], Loader] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


Fingerprints = list[Process]  # by rank, and then in the order in which they were started


def read(folder: Path, job: Job) -> Fingerprints:
    """Empty if a hook failed, since a part of them could pass for all."""
    if any(each.probe in ("fingerprinting", "lifecycle") for process in job.processes for each in process.problems):
        return []
    trained = {each.settings.id for rank in job.ranks for each in rank.loader_stats if each.is_trained_on}
    processes: dict[tuple[int, ...], Process] = defaultdict(Process)
    for path in folder.glob(f"*{SUFFIX}"):
        for line in path.read_text().split("\n")[:-1]:  # the last may have been cut short
            record = json.loads(line)
            _add(processes[tuple(record["process"])], record, trained)
    return [processes[key] for key in sorted(processes)]


def _add(process: Process, record: dict[str, Any], trained: set[int]) -> None:
    if "input" in record:
        process.steps.append(Step([Content(*row) for row in record["input"]], tuple(record["draws"])))
    elif "loss" in record:
        if not process.steps:
            process.steps.append(Step([]))
        process.steps[-1].losses.append(record["loss"])
    else:
        loader = Loader(record["name"], record["loader"] in trained, tuple(record["lengths"]), record["in_order"])
        epoch = process.loaders.setdefault((record["name"], record["loader"]), loader).epochs[record["epoch"]]
        if "samples" not in record:
            epoch.ran_out = True
            return
        keys = record["indices"] or [None] * len(record["samples"])
        draws = (*record["draws"], hash(tuple(record["indices"] or ()))) if record["draws"] else ()
        epoch.samples += [Sample(Content(*each), key, draws) for each, key in zip(record["samples"], keys, strict=True)]
        epoch.batch_sizes.append(len(keys))
