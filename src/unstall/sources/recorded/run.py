"""Opens a run's folder as a source."""

from __future__ import annotations

import functools
from collections import defaultdict
from pathlib import Path

from unstall.sources.recorded.processes import host_of
from unstall.sources.recorded.threads import timeline_of, training_threads
from unstall.store.reader import ProcessLog, Recording, files_of, read_files
from unstall.store.segments import segment_named
from unstall.timeline.model import Part, Source

_TRIES = 3


def open_run(folder: Path, *of_other_hosts: Path) -> Source:
    """It shows the run as it is now, however long the job goes on."""
    sizes = files_of(folder, *of_other_hosts)
    sizes = {path.absolute(): size for path, size in sizes.items()}  # the program may change its working folder

    folders = [each.absolute() for each in (folder, *of_other_hosts)]

    def read(paths: list[Path]) -> Part:
        recording = read_files(folder, {path: sizes[path] for path in paths})
        host = segment_named(paths[0].name).host
        for _ in range(_TRIES if recording.damage and all(map(Path.is_dir, folders)) else 0):
            now = {path: size for path, size in files_of(*folders).items() if segment_named(path.name).host == host}
            if not recording.damage or not any(segment_named(path.name).is_summary for path in now.keys() - paths):
                break
            recording, paths = read_files(folder, now), list(now)  # a summary has replaced some since they were listed
        return part_of(recording)

    return Source(str(folder), [functools.partial(read, paths) for paths in _by_host(list(sizes))], sum(sizes.values()))


def source_of(recording: Recording) -> Source:
    """For records that are in memory already."""
    return Source(str(recording.folder), [functools.partial(part_of, recording)])


def part_of(recording: Recording) -> Part:
    by_host: dict[str, list[ProcessLog]] = defaultdict(list)
    for log in recording.logs:
        by_host[log.process.host].append(log)
    hosts = [(host_of(logs), logs) for logs in by_host.values()]
    timelines = [
        functools.partial(timeline_of, log, logs, host)
        for host, logs in hosts
        for log in logs
        if not log.is_worker and training_threads(log)
    ]
    return Part([process for host, _ in hosts for process in host.processes], timelines, recording.damage)


def _by_host(paths: list[Path]) -> list[list[Path]]:
    """Files that were renamed may be of any host, so then all are read together."""
    groups = defaultdict(list)
    for path in paths:
        if not (host := segment_named(path.name).host):
            return [paths]
        groups[host].append(path)
    return list(groups.values())
