"""`unstall bench`, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any

from rich.console import RenderableType

from unstall.report.console import indented, plain, show, table
from unstall.wording import counted, duration, figure, milliseconds, percent, size

if TYPE_CHECKING:
    from unstall.experiments.bench.results import Advice, BenchResult, Budget, Mode

_NOTABLE_SLOWDOWN = 2
_SPREAD = ["mean", "p50", "p95", "p99", "min", "max"]
_THREAD_CAVEAT = (
    "The simulated step leaves the GIL free. A model that is busy in Python shares it with Prefetch's thread, "
    "so check the gain with `unstall run`."
)


def bench_document(result: BenchResult) -> dict[str, Any]:
    """The top level is for the first step time; `sweep` has the same keys for each."""
    sweep = [
        {
            "step_ms": advice.step_ms,
            "modes": [_mode_json(result, mode, at) for mode in result.modes],
            "budget": asdict(advice.budget),
            "recommendation": {key: value for key, value in asdict(advice).items() if key not in ("budget", "step_ms")},
        }
        for at, advice in enumerate(result.advice)
    ]
    run = {"epochs": result.request.epochs, "warmup_batches": result.request.warmup, "cores": result.cores}
    return {"data": asdict(result.data), **run, **sweep[0], "sweep": sweep}


def _mode_json(result: BenchResult, mode: Mode, at: int) -> dict[str, Any]:
    timing = asdict(mode.timings[at]) if mode.timings else {}
    return {
        **{key: value for key, value in asdict(mode).items() if key != "timings"},
        **{key: timing.get(key) for key in ("utilization", "samples_per_s", "batches", "samples", "wall_s")},
        "idle_share": 1 - timing["utilization"] if timing else None,
        "slowdown": result.slowdown(mode, at),
        "fetch_ms": timing.get("fetch"),
        "step_ms": timing.get("step"),
        "keeps_up_from_ms": result.keeps_up_from_ms(mode),
    }


def print_bench(result: BenchResult, file: IO[str]) -> None:
    show(file, bench_text(result))


def bench_text(result: BenchResult) -> list[RenderableType]:
    return [part for block in _blocks(result) if block for part in ("", *block)][1:]


def _blocks(result: BenchResult) -> Iterator[list[RenderableType]]:
    measured = [mode for mode in result.modes if mode.timings]
    yield [plain(_heading(result))]
    if measured:
        for at, step_ms in enumerate(result.request.step_ms):
            yield [plain(f"With a {step_ms:g} ms step", "bold"), _summary(result, measured, at)]
            yield [_spreads(measured, at)]
        if len(result.advice) > 1:
            yield [plain("Utilisation by step time", "bold"), _sweep(result, measured)]
    yield _reasons(result)
    yield [plain(note) for note in _notes(result, measured)]
    for advice in result.advice if measured else ():
        yield list(_advice(advice))
    if any((advice.mode or "").startswith("prefetch") for advice in result.advice):
        yield [plain(_THREAD_CAVEAT, "dim")]


def _heading(result: BenchResult) -> str:
    data, request = result.data, result.request
    epochs = counted(request.epochs, "epoch")
    if data.batches is not None:
        epochs += f" of {counted(data.batches, 'batch', 'batches')}"
    if data.samples is not None:
        epochs += f" ({counted(data.samples, 'sample')})"
    warmup = counted(request.warmup, "warm-up batch", "warm-up batches")
    return f"{data.name}: {epochs}, after {warmup}, on {counted(result.cores, 'core')}"


def _summary(result: BenchResult, modes: list[Mode], at: int) -> RenderableType:
    rows = []
    for mode in modes:
        timing, slowdown = mode.timings[at], result.slowdown(mode, at)
        rows.append(
            [
                mode.name,
                percent(timing.utilization),
                percent(1 - timing.utilization),
                figure(timing.samples_per_s),
                "-" if slowdown is None else f"{slowdown:.2f}x",
                duration(mode.setup_s),
                size(mode.memory_bytes),
                size(mode.disk_bytes) if mode.disk_bytes else "-",
            ]
        )
    return table(["mode", "utilisation", "idle", "samples/s", "slowdown", "set-up", "memory", "disk"], rows)


def _spreads(modes: list[Mode], at: int) -> RenderableType:
    rows = [
        [label, mode.name, *(figure(getattr(getattr(mode.timings[at], part), name)) for name in _SPREAD)]
        for part in ("fetch", "step")
        for label, mode in zip([part] + [""] * len(modes), modes, strict=False)
    ]
    return table(["ms", "", *_SPREAD], rows, left=(0, 1))


def _sweep(result: BenchResult, modes: list[Mode]) -> RenderableType:
    steps = sorted(enumerate(result.request.step_ms), key=lambda step: -step[1])
    rows = []
    for mode in modes:
        shortest = result.keeps_up_from_ms(mode)
        reach = "never" if shortest is None else "always" if shortest == steps[-1][1] else f"down to {shortest:g} ms"
        rows.append([mode.name, *(percent(mode.timings[at].utilization) for at, _ in steps), reach])
    return table(["mode", *(f"{step_ms:g} ms" for _, step_ms in steps), "keeps up"], rows, left=(0, len(steps) + 1))


def _reasons(result: BenchResult) -> list[RenderableType]:
    names: dict[str, list[str]] = {}
    for mode in result.modes:
        if not mode.timings:
            names.setdefault(f"{mode.status}: {mode.reason}", []).append(mode.name)
        elif mode.same_data is False:
            names.setdefault(f"gave other data: {mode.data_note}.", []).append(mode.name)
    return [plain(f"{', '.join(group)} {reason}", "yellow") for reason, group in names.items()]


def _notes(result: BenchResult, measured: list[Mode]) -> Iterator[str]:
    data = result.data
    if measured and all(mode.same_data for mode in measured):
        yield "Every mode that ran delivered the same data."
    unsure: dict[str | None, list[str]] = {}
    for mode in measured:
        if mode.same_data is None:
            unsure.setdefault(mode.data_note, []).append(mode.name)
    for note, names in unsure.items():
        yield f"Data check of {'all modes' if len(names) == len(measured) else ', '.join(names)}: {note}."
    if data.cut_short and measured:
        whole = f" from {data.full_batches:,} batches" if data.full_batches else ""
        decoded = f" The whole is about {size(data.full_bytes)} decoded." if data.full_bytes else ""
        yield (
            f"Epochs were cut{whole} (see --batches), so their starts weigh more than in training, "
            f"and set-up, memory and disk are for this part only.{decoded}"
        )
    if (data.first_pass_slowdown or 0) >= _NOTABLE_SLOWDOWN:
        yield (
            f"The very first pass was {data.first_pass_slowdown:.1f} times slower than the second. If that was "
            "storage, and the data does not fit in memory, training will read more slowly than these modes did."
        )


def _advice(advice: Advice) -> Iterator[RenderableType]:
    yield plain(_budget(advice.budget))
    if advice.mode is None:
        yield plain("No mode that ran can be recommended.", "bold")
        return
    gain = f"{percent(advice.utilization)} utilisation"
    if advice.speedup_over_lazy is not None and advice.mode != "lazy":
        gain += f", {advice.speedup_over_lazy:.2f}x lazy"
    if advice.keeps_up:
        yield plain(f"Use {advice.mode}, the least change that keeps up: {gain}.", "bold")
    else:
        yield plain(f"No usable mode keeps up. Use {advice.mode} ({gain}), and make batches cheaper to load.", "bold")
    if advice.code is not None:
        yield indented(advice.code)


def _budget(budget: Budget) -> str:
    opening = f"Decode budget: {budget.budget_ms:g} ms a batch"
    if budget.decode_ms is None or budget.budget_per_sample_ms is None or budget.decoders_needed is None:
        return f"{opening}. What decoding takes is unknown, as lazy was not measured."
    spent = (
        f"{opening} ({milliseconds(budget.budget_per_sample_ms)} a sample). "
        f"Decoding takes {milliseconds(budget.decode_ms)}"
    )
    if budget.decoders_needed <= 1:
        return f"{spent}, which fits."
    return f"{spent}, so it needs {budget.decoders_needed} decoders at once, or a cache."
