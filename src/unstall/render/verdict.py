"""The short answer: how much of the time training waited, on what, and at which line."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.ledger import USEFUL
from unstall.diagnosis.report import Report
from unstall.render.console import indented, plain
from unstall.render.findings import findings
from unstall.render.hang import hang_text
from unstall.wording import counted, duration, figure, percent

BAR_WIDTH = 34
SMALLEST_SHARE_SHOWN = 0.005
_LABELS = {"other": "loop code", "gc": "garbage collection"}


def bucket_label(bucket: str) -> str:
    is_useful = any(bucket == each.name for each in USEFUL)
    return f"GIL, in {bucket}" if is_useful else _LABELS.get(bucket, bucket.replace("_", " "))


def verdict(report: Report, ascii_only: bool, in_full: bool) -> Iterator[RenderableType]:
    if report.hang:
        yield from (*hang_text(report.hang), "")
    yield _headline(report)
    yield plain(_throughput(report), "dim")
    yield ""
    yield from _bars(report, ascii_only)
    yield from findings(report, in_full)
    if report.notes:
        yield ""
        yield from (indented(f"Note: {note}", 0, "dim") for note in report.notes)


def _headline(report: Report) -> RenderableType:
    counts = [counted(report.steps, "step")]
    if report.loaders:
        counts.append(counted(max(report.loaders, key=lambda loader: loader.batches).epoch_count, "epoch"))
    counts.append(counted(report.ranks, "rank"))
    lost = f"{duration(report.waiting_share * report.loop_s)} of {duration(report.loop_s)}"
    return plain(f"Waiting {percent(report.waiting_share)} of the time: {lost}", "bold") + f"   ({', '.join(counts)})"


def _throughput(report: Report) -> str:
    rates = {"steps": report.steps_per_s, "samples": report.samples_per_s, "tokens": report.tokens_per_s}
    text = ", ".join(f"{figure(rate)} {name}/s" for name, rate in rates.items() if rate is not None)
    return f"{text}; with --set {' '.join(report.overrides)}" if report.overrides else text


def _bars(report: Report, ascii_only: bool) -> Iterator[RenderableType]:
    full, empty = "#." if ascii_only else "█░"
    waits = sorted(
        ((bucket_label(name), lost / report.loop_s) for name, lost in report.lost.items()), key=lambda row: -row[1]
    )
    rows = [("model", 1 - report.waiting_share), *(row for row in waits if row[1] >= SMALLEST_SHARE_SHOWN)]
    width = max(len(label) for label, _ in rows) + 2
    for label, share in rows:
        filled = round(share * BAR_WIDTH)
        bar = plain(full * filled, "cyan" if label == "model" else "yellow") + plain(
            empty * (BAR_WIDTH - filled), "dim"
        )
        yield plain(f"  {label:{width}}") + bar + f" {percent(share):>4}"
