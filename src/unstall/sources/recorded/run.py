"""Opens a run's folder as a source."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from pathlib import Path

from unstall.sources.recorded.processes import host_of
from unstall.sources.recorded.threads import timeline_of, training_threads
from unstall.store.reader import ProcessLog, Recording, files_of, read_files
from unstall.timeline.model import Part, Source

_OUR_NAME = re.compile(r"(?P<host>\w+)-\d+[-.]")


def open_run(folder: Path, *of_other_hosts: Path) -> Source:
    """It shows the run as it is now, however long the job goes on."""
    sizes = files_of(folder, *of_other_hosts)
    sizes = {path.absolute(): size for path, size in sizes.items()}  # the program may change its working folder

    def read(paths: list[Path]) -> Part:
        return part_of(read_files(folder, {path: sizes[path] for path in paths}))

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
        if not (name := _OUR_NAME.match(path.name)):
            return [paths]
        groups[name["host"]].append(path)
    return list(groups.values())
