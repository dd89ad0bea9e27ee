"""What a profiler trace adds: each device's time, the steps, the kernels and the operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unstall.analysis.devices.kernels import KernelProfile
from unstall.analysis.devices.summary import DeviceSummary
from unstall.analysis.devices.time import DeviceTime
from unstall.report import cells
from unstall.report.document import Bar, Bars, Paragraph, Part, Row, Section, Table
from unstall.report.labels import MODEL, colour_name, phase_label
from unstall.report.sections.shares import SMALLEST_SHARE_SHOWN
from unstall.results.report import Report
from unstall.wording import counted, duration, percent

ROWS_SHOWN = 10
NAME_WIDTH = 60
# A label and a colour for each.
COMPUTE, COMMUNICATION, COPIES = ("compute", MODEL), ("communication", "peers"), ("copies", "batch")
QUEUED, UNKNOWN_GAPS = ("idle, work queued", "starting"), ("idle, events missing", "faint")


def idle_in(category: str) -> tuple[str, str]:
    return f"idle in {phase_label(category)}", colour_name(category)


def device_bars(devices: Sequence[DeviceTime]) -> Bars | None:
    """The mean over devices. None unless they are from a trace, which tells whose each gap is."""
    totals: dict[tuple[str, str], float] = {}
    for each in (each for each in devices if each.idle_queued_s is not None):
        parts = {COMPUTE: each.compute_s, COMMUNICATION: each.exposed_communication_s, COPIES: each.exposed_copy_s}
        parts |= {idle_in(category): seconds for category, seconds in (each.idle_by_host or {}).items()}
        parts |= {QUEUED: each.idle_queued_s, UNKNOWN_GAPS: each.idle_unknown_s}
        for kind, seconds in (parts | {("not recorded", "faint"): each.unrecorded_s}).items():
            totals[kind] = totals.get(kind, 0) + (seconds or 0) / len(devices)
    if not (whole := sum(totals.values())):
        return None
    shown = [kind for kind in totals if kind != COMPUTE and totals[kind] >= SMALLEST_SHARE_SHOWN * whole]
    kinds = [COMPUTE, *sorted(shown, key=lambda kind: -totals[kind])]
    return Bars(
        "Where the device's time went",
        [Bar(*each, cells.duration(totals[each]), cells.percent(totals[each] / whole)) for each in kinds],
    )


def straggler_line(report: Report) -> Iterator[Paragraph]:
    if report.is_traced and (late := report.straggler):
        waited = f"the others wait {duration(late.others_waited_s)} for it in collectives"
        yield Paragraph(f"rank {late.rank}; {waited}", label="Straggler")


def kernel_sections(report: Report) -> Iterator[Section]:
    """The detail is that of the straggler, or else of the first rank."""
    if not report.is_traced:
        return
    if len(report.devices) > 1 and report.lost is not None:
        headers = ["rank", "device", "compute", "communication", "copies", "idle", "idle share"]
        caption = "Communication and copies count only where no compute overlaps them."
        yield Section("Devices side by side", [Table(headers, list(map(_device_row, report.devices)), caption)])
    late = report.straggler.rank if report.straggler else None
    device = next((each for each in report.devices if each.rank == late), report.devices[0])
    if (profile := device.profile) is None:
        return
    of = f" (rank {device.rank})" if report.ranks > 1 else ""
    if len(profile.by_step) > 1:
        yield Section(f"Time by step{of}", _steps(profile).cut_to(ROWS_SHOWN))
    if profile.kernels:
        yield Section(f"Kernels{of}", list(_kernels(profile)))
    if profile.operators:
        yield Section(f"Operators, by their own time{of}", [_operators(profile)])


def _device_row(device: DeviceSummary) -> Row:
    times = device.compute_s, device.exposed_communication_s, device.exposed_copy_s, device.idle_s
    name = device.name if device.index is None else f"{device.name}:{device.index}"
    return [str(device.rank), name, *map(cells.duration, times), cells.percent(device.idle_share)]


def _steps(profile: KernelProfile) -> Table:
    headers = ["step", "host", "device", "compute", "communication", "copies", "idle"]
    columns = 2 if profile.by_step[0].device_ms is None else len(headers)
    rows: list[Row] = [
        [cells.amount(number), *map(cells.milliseconds, vars(step).values())][:columns]
        for number, step in enumerate(profile.by_step, 1)
    ]
    return Table(headers[:columns], rows)


def _kernels(profile: KernelProfile) -> Iterator[Part]:
    kinds = sorted((profile.by_kind or {}).items(), key=lambda item: -item[1])
    if whole := sum(seconds for _, seconds in kinds):
        shares = (f"{kind} {percent(time / whole)}" for kind, time in kinds if time >= SMALLEST_SHARE_SHOWN * whole)
        yield Paragraph(", ".join(shares), label="By kind")
    if profile.kernel_count:
        count, short = counted(profile.kernel_count, "kernel"), percent(profile.short_kernel_share)
        yield Paragraph(f"Of {count}, {short} took less than 10 µs, which is about what a launch costs.")
    rows: list[Row] = [
        (
            each.name.removeprefix("void ")[:NAME_WIDTH],
            each.kind,
            cells.amount(each.calls),
            cells.duration(each.device_s),
        )
        for each in profile.kernels[:ROWS_SHOWN]
    ]
    yield Table(["kernel", "kind", "calls", "device"], rows)


def _operators(profile: KernelProfile) -> Table:
    columns = 4 if profile.operators[0].device_s is None else 5
    rows: list[Row] = [
        (
            each.name[:NAME_WIDTH],
            each.kind,
            cells.amount(each.calls),
            *map(cells.duration, (each.host_s, each.device_s)),
        )
        for each in profile.operators[:ROWS_SHOWN]
    ]
    return Table(["operator", "kind", "calls", "host", "device"][:columns], [row[:columns] for row in rows])
