"""Shows views of a job one after another, until it ends."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from unstall.analysis.job import NothingRecorded, analyse
from unstall.report.document import Code
from unstall.report.documents.watch import View, finding_line, status_line, watch_document
from unstall.report.renderers.terminal import show, show_in_place
from unstall.results.report import make_report
from unstall.sources.recorded.live import LiveRun
from unstall.wording import duration

# Recorded processes write twice a second, even when they hang.
SILENT_S = 10
# The watcher often shares a host with the job, so it rests this many times longer than it works.
REST = 9


def views(
    run: LiveRun,
    every_s: float,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[View]:
    heard_at, bytes_read = clock(), 0
    while True:
        began, source = clock(), run.poll()
        if run.bytes_read > bytes_read:
            heard_at, bytes_read = began, run.bytes_read
        ended, silence = run.has_ended, began - heard_at
        state = (
            f"nothing written for {duration(silence)}: it may have been killed" if silence >= SILENT_S else "running"
        )
        state = "ended" if ended else state
        try:
            job = analyse(source)
        except NothingRecorded:
            is_cut = run.has_earlier_records
            if not is_cut and (ended or run.is_unreadable):
                raise
            when = f"in the last {duration(run.window_s)} (see --window)" if is_cut else "yet"
            view = View(f"{run.folder}: no step {when}; {state}", ended)
        else:
            view = View(state, ended, job, make_report(job))
        worked = clock() - began
        yield view
        if ended:
            return
        sleep(max(every_s - worked, REST * worked))


def show_once(view: View, file: IO[str]) -> None:
    show(file, watch_document(view))


def show_live(series: Iterable[View], file: IO[str]) -> None:
    show_in_place(file, (functools.partial(watch_document, view) for view in series))


def show_lines(series: Iterable[View], file: IO[str]) -> None:
    """A line for each view, and one more whenever the finding changes."""
    said: object = None
    for view in series:
        lines = [status_line(view)]
        if view.report is not None:
            found = [(each.cause, each.loader) for each in view.report.findings[:1]]
            lines += [finding_line(view.report)] * (found != said)
            said = found
        stamp = time.strftime("%H:%M:%S")
        show(file, *(Code(f"{stamp} {' '.join(line.splitlines())}") for line in lines))
