"""What the first screen says beside the bars, and where a healthy job's verdict leads."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from unstall.experiments.launcher.command import as_typed
from unstall.masking import MASK
from unstall.report.document import Code, Paragraph, Part, Tone
from unstall.report.labels import source_line
from unstall.results.report import Report
from unstall.timeline.codes import MODEL_CATEGORIES
from unstall.timeline.stacks import Line
from unstall.wording import duration, milliseconds, percent

OUTSIDE_SHARE = 0.2  # of the wall time, from which start-up or shutdown is on the first screen
LINES_SHOWN = 3
SMALLEST_LINE_SHARE = 0.002


def overview(report: Report) -> Iterator[Paragraph]:
    if phases := _phases(report):
        shares = ", ".join(f"{name} {percent(seconds / report.loop_s)}" for name, seconds in phases.items())
        yield Paragraph(shares, Tone.DIM, "Training" if report.evaluation_s else "Model")
    if report.layer_profile and report.layer_profile.tree:
        own_ms = [each.own_forward_ms + (each.own_backward_ms or 0) for each in report.layer_profile.tree]
        layer = report.layer_profile.tree[own_ms.index(max(own_ms))]
        yield Paragraph(f"{layer.name} ({layer.type}), {milliseconds(max(own_ms))} a step", label="Slowest layer")
    wall_s = (report.startup_s or 0) + report.loop_s + (report.shutdown_s or 0)
    for name, seconds, lines in (
        ("Start-up", report.startup_s, report.startup),
        ("Shutdown", report.shutdown_s, report.shutdown),
    ):
        if seconds and seconds >= OUTSIDE_SHARE * wall_s:
            at = "".join(f", {duration(each.time_s)} of it at {source_line(each.where)}" for each in lines[:1])
            yield Paragraph(f"{name} took {duration(seconds)} more{at}")


def _phases(report: Report) -> dict[str, float]:
    """The device's seconds in each phase of training."""
    if report.lost is None or not report.train_steps:
        return {}
    names = [category.name for category in MODEL_CATEGORIES]
    if timed := [device.phases for device in report.devices if device.phases]:
        scale = report.loop_s / report.detailed_s / len(timed)
        phases = {name: scale * sum(each[name] for each in timed) for name in names}
    else:
        phases = {name: max(0.0, report.ledger[name] - report.lost[name]) for name in names}
    phases["forward"] = max(0.0, phases["forward"] - (report.evaluation_s or 0))
    return phases if any(phases.values()) else {}


def next_steps(report: Report) -> Iterator[Part]:
    """For a job with no finding."""
    if report.waiting_share is None or report.is_too_short:
        return
    lost: dict[Line, float] = defaultdict(float)
    for hot in chain.from_iterable(report.lines.values()):  # a line may wait in several categories
        lost[hot.where] += hot.lost_s
    for line in sorted(lost, key=lambda line: -lost[line])[:LINES_SHOWN]:
        if lost[line] >= SMALLEST_LINE_SHARE * report.loop_s:
            yield Paragraph(f"{percent(lost[line] / report.loop_s)} waits at {source_line(line)}", Tone.DIM)
    if report.layer_profile is None:
        option, label = "--layers", "To find the slowest layers"
    elif report.trace is None:
        option, label = "--trace", "To find the slowest operators"
    else:
        return
    if report.command and not any(MASK in word for word in report.command):
        options = [option, *(word for setting in report.overrides for word in ("--set", setting))]
        yield Code(shlex.join(["unstall", "run", *options, *as_typed(report.command)]), label=label, language="sh")
    else:
        yield Paragraph(f"{label}, record the job with `unstall run {option}`.")
