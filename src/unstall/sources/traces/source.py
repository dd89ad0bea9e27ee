"""Opens trace files as a source."""

from __future__ import annotations

import contextlib
import functools
import pickle
import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from unstall.sources.traces.events import Trace, read_trace
from unstall.sources.traces.files import NotATrace, likely_size, pieces_of, traces_in
from unstall.sources.traces.parser import has_events
from unstall.sources.traces.processes import is_ranked, rows_by_process
from unstall.sources.traces.timelines import timeline_of
from unstall.timeline.facts import Placement
from unstall.timeline.model import Part, Source
from unstall.timeline.process import Process

_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,6})(?!\d)", re.IGNORECASE)
_CYCLE_IN_NAME = re.compile(r"\.\d+\.pt\.trace\.json.*")  # as `tensorboard_trace_handler` names its files
_MOST_RANKS = 1 << 20
# Ranks are held in full only as far as their files add up to this.
_HELD_BYTES = 1 << 30
_WORTH_KEEPING_BYTES = 4 << 20


def open_traces(*paths: Path) -> Source:
    """Each is a trace, or a folder of them."""
    files = list(dict.fromkeys(file for path in paths for file in (traces_in(path) if path.is_dir() else [path])))
    # A folder may hold other JSON too, which must not count as a rank.
    writers = list(dict.fromkeys(_writer(file) for file in files if file in paths or has_events(pieces_of(file))))
    sizes = [likely_size(file) for file in files]
    # The ranks of a large job are read more than once, and parsing is most of that work.
    kept = _Copies() if len(files) > 1 and max(sizes) > _WORTH_KEEPING_BYTES else None

    def read(number: int, absolute: Path) -> Part:
        file, writer = files[number], _writer(files[number])
        copy = kept.folder / str(number) if kept else None
        try:
            trace = _read_once(str(file), absolute, copy)
        except NotATrace as error:
            if file in paths:
                raise
            return Part([], [], [str(error)])
        rank = writer if isinstance(writer, int) else writers.index(writer) if writer in writers else 0
        return part_of(trace, Placement(rank, len(writers)))

    parts = [functools.partial(read, number, file.absolute()) for number, file in enumerate(files)]
    return Source(str(paths[0]), parts, sum(sizes), most_in_detail=max(1, _HELD_BYTES // max(1, *sizes)))


class _Copies:
    """A private folder that is removed with its source."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="unstall-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def _writer(file: Path) -> int | str:
    """The rank that a file is named for, or else what the files of one process have in common."""
    found = _RANK_IN_NAME.search(file.name)
    return int(found[1]) if found else _CYCLE_IN_NAME.sub("", str(file))


def _read_once(name: str, path: Path, copy: Path | None) -> Trace:
    if copy and copy.exists():
        with copy.open("rb") as file:
            trace: Trace = pickle.load(file)
        return trace
    trace = read_trace(name, pieces_of(path))
    if copy:
        with contextlib.suppress(OSError):  # with no room, the file is parsed again
            with copy.with_suffix(".part").open("wb") as out:
                pickle.dump(trace, out, pickle.HIGHEST_PROTOCOL)
            copy.with_suffix(".part").rename(copy)
    return trace


def part_of(trace: Trace, assumed: Placement) -> Part:
    """`assumed` holds where the trace itself does not tell."""
    groups = rows_by_process(trace)
    stated = info if isinstance(info := trace.header.get("distributedInfo"), dict) else {}
    ranks: Sequence[object] = range(assumed.rank * len(groups), (assumed.rank + 1) * len(groups))
    if is_ranked(trace):
        ranks = [trace.lanes[trace.events.lane[rows][0]].rank for rows in groups]
    elif len(groups) == 1:
        ranks = [stated.get("rank")]
    world_size = max(_count(stated.get("world_size"), assumed.world_size * len(groups)), len(groups))
    is_group = world_size > 1
    if not is_group:  # separate jobs that are named together are set side by side
        world_size = assumed.world_size
        ranks = [assumed.rank] if world_size > 1 else ranks
    process = Process(booted=trace.began, last_heard=float(trace.events.end.max()))
    placements = [Placement(_count(rank, assumed.rank), world_size, in_group=is_group) for rank in ranks]
    timelines = [
        functools.partial(timeline_of, trace, rows, process, placement)
        for rows, placement in zip(groups, placements, strict=True)
    ]
    return Part([process], timelines, trace.damage)


def _count(value: object, otherwise: int) -> int:
    return value if isinstance(value, int) and 0 <= value < _MOST_RANKS else otherwise
