"""Replaces a host's oldest segments with a summary, and changes none of the job's totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from unstall.sources.recorded.processes import host_of
from unstall.sources.recorded.threads import timeline_of, training_threads
from unstall.sources.recorded.totals import earlier_note
from unstall.store import cap, notes, segments, summary, tables
from unstall.store.format import DRAFT
from unstall.store.reader import ProcessLog, parse, read_logs
from unstall.timeline.model import Timeline, Totals

# A loop's start, its end and the totals of all of it so far, or None if the thread ran none.
Measure = Callable[[Timeline], tuple[float, float, Totals] | None]

# A loop keeps at least this many marks, or a long hang would leave nothing of it.
_LAST_MARKS = 200
# Replaced files stay until the next compaction, for whoever is reading them, unless this share of the cap is in use.
_CROWDED_SHARE = 0.8


def compact(folder: Path, host: str, limit: int, measure: Measure, is_alive: Callable[[int], bool]) -> None:
    """Until the host's files are back at their share of `limit` bytes."""
    _delete_replaced(folder, host)
    while True:
        sizes = segments.sizes_on(host, str(folder))
        if sum(sizes.values()) >= _CROWDED_SHARE * limit:
            _delete_replaced(folder, host)
        if sum(sizes[each.name] for each in segments.current(sizes)) <= cap.KEPT_SHARE * limit:
            return
        if not compact_oldest(folder, host, measure, is_alive):
            return


def _delete_replaced(folder: Path, host: str) -> None:
    names = segments.sizes_on(host, str(folder))
    kept = {each.name for each in segments.current(names)}
    for name in names:
        if name.endswith(DRAFT) or (segments.segment_named(name).host == host and name not in kept):
            (folder / name).unlink(missing_ok=True)


def compact_oldest(folder: Path, host: str, measure: Measure, is_alive: Callable[[int], bool]) -> bool:
    """False if the oldest segments may still grow. It reads the next ones too, which show what is still needed."""
    sizes = segments.sizes_on(host, str(folder))
    files = [each for each in segments.current(sizes) if each.host == host]
    numbers = sorted({each.number for each in files if not each.is_summary})
    if not numbers or not cap.is_closed(numbers[0], cap.read_state(str(folder), host)[0]):
        return False
    old = {folder / each.name: sizes[each.name] for each in files if each.number <= numbers[0]}
    later = {folder / each.name: sizes[each.name] for each in files if each.number in numbers[1:2]}
    goes_on = {each.process for each in files if each.number > numbers[0]}
    logs = {name: log for name, log in read_logs(old, strict=True).items() if log.notes(notes.Process)}
    ended = [
        logs.pop(name)
        for name, log in list(logs.items())
        if log.is_worker and name not in goes_on and (log.ended or not is_alive(log.process.pid))
    ]
    by_process = _summaries(logs, old, later, measure)
    if ended:
        by_process[f"{host}-0-0"] = summary.ended_workers(ended)
    if any(path.stat().st_size != size for path, size in old.items()):
        return False
    summary.write_summary(folder / segments.name_of(segments.summary_of(host), numbers[0]), by_process)
    return True


def _summaries(
    logs: Mapping[str, ProcessLog], old: Mapping[Path, int], later: Mapping[Path, int], measure: Measure
) -> dict[str, bytes]:
    """A loop's earlier totals are what the analysis finds before the cut, less what it finds in what is left.

    So the sum is exact wherever the cut falls, and lost time needs no second definition.
    """
    wholes, followers, summaries = read_logs({**old, **later}, strict=True), read_logs(later, strict=True), {}
    for name, log in logs.items():
        following = followers.get(name) or ProcessLog(name)
        if log.is_worker or not training_threads(log):
            summaries[name] = summary.summary_of(log, following, None, math.inf)
            continue
        whole = _alone(wholes[name])
        start, end, totals = measure(whole) or (math.inf, math.inf, Totals())
        since = max(whole.known_from, _cut(log, wholes[name], whole.thread, end))
        summaries[name] = summary.summary_of(log, following, whole.thread, since)
        if start < since:
            rest = parse(summaries[name] + summary.note_blocks([earlier_note(whole.thread, since, Totals())]), name)
            own = {path: size for path, size in later.items() if segments.segment_named(path.name).process == name}
            left = measure(_alone(read_logs(own, {name: rest}, strict=True)[name]))
            earlier = totals - left[2] if left else totals
            summaries[name] += summary.note_blocks([earlier_note(whole.thread, since, earlier)])
    return summaries


def _alone(log: ProcessLog) -> Timeline:
    """No total of a loop depends on another process."""
    return timeline_of(log, [log], host_of([log]))


def _cut(old: ProcessLog, whole: ProcessLog, thread: int, loop_end: float) -> float:
    """The last instant of the old segments, or an earlier one if too little of the loop follows."""
    in_old, in_whole = (
        np.sort(np.append(log.marks(thread).time, log.rows(tables.MARKED_STEPS, thread).time)) for log in (old, whole)
    )
    in_whole = in_whole[in_whole <= loop_end]
    return float(min(in_old[-1], in_whole[-_LAST_MARKS])) if len(in_old) and len(in_whole) > _LAST_MARKS else -math.inf
