"""The names of a run's files. A process writes a series of segments, and a host's summary replaces the oldest."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from unstall.store.format import SUFFIX

_NAME = re.compile(rf"(?P<process>(?P<host>\w+)-(summary|\d+(-\d+)?))(\.(?P<number>[0-9]{{1,18}}))?\{SUFFIX}")


class Segment(NamedTuple):
    name: str
    host: str  # empty for a file that was renamed, which is taken to hold a whole process
    process: str
    number: int  # of a summary: the last that it replaces

    @property
    def is_summary(self) -> bool:
        return self.process == summary_of(self.host)


def segment_named(name: str) -> Segment:
    if found := _NAME.fullmatch(name):
        return Segment(name, found["host"], found["process"], int(found["number"] or 0))
    return Segment(name, "", name, 0)


def name_of(process: str, number: int) -> str:
    return f"{process}.{number}{SUFFIX}" if number else process + SUFFIX


def summary_of(host: str) -> str:
    return f"{host}-summary"


def current(names: Iterable[str]) -> list[Segment]:
    """The files that no summary has replaced, oldest first."""
    segments = [segment_named(name) for name in names if name.endswith(SUFFIX)]
    segments.sort(key=lambda each: (each.number, each.name))
    summaries = {each.host: each for each in segments if each.is_summary}
    replaced = {host: summary.number for host, summary in summaries.items()}
    return [each for each in segments if each.number > replaced.get(each.host, -1) or each is summaries[each.host]]


def sizes_on(host: str, folder: str) -> dict[str, int]:
    """Of all that a host has written there, by name."""
    sizes = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.name.startswith(f"{host}-"):
                    sizes[entry.name] = entry.stat().st_size
            except FileNotFoundError:  # it was replaced a moment ago
                continue
    return sizes
