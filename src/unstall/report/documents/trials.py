"""What `try` measured, what it kept, and the edit."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from unstall.experiments.trials.results import Attempt, Data, Edit, Outcome, Trial
from unstall.report import cells
from unstall.report.charts.figures import figure_of, hovering, labelled_rows, numbers, text
from unstall.report.document import (
    Cell,
    Chart,
    ChartGroup,
    Code,
    Document,
    Headline,
    Paragraph,
    Part,
    Row,
    Section,
    Table,
    Tone,
)
from unstall.report.labels import place_of
from unstall.report.sections.findings import fix_paragraph, source_of
from unstall.timeline.stacks import Line
from unstall.wording import counted, percent, speedup

_OUTCOMES = {
    Outcome.FASTER: "faster",
    Outcome.SLOWER: "slower",
    Outcome.NO_GAIN: "no gain",
    Outcome.UNCLEAR: "unclear",
    Outcome.NOT_MEASURED: "not measured",
}


def attempt_document(attempt: Attempt) -> Document:
    kept = next((each for each in reversed(attempt.trials) if each.is_kept), None)
    others = [paragraph for each in attempt.trials if each is not kept for paragraph in _about_another(each)]
    summary = [*(_about_the_kept(kept) if kept else ()), *([_trials(attempt)] if attempt.trials else ()), *others]
    return Document(
        _headline(attempt),
        shlex.join([os.path.basename(attempt.command[0]), *attempt.command[1:]]),
        summary=summary,
        verdict=[*_edits(attempt), *_what_is_left(attempt)],
        notes=[Paragraph(note, Tone.DIM, "Note") for note in attempt.notes],
        charts=lambda: [_chart(attempt)],
    )


def _headline(attempt: Attempt) -> Headline:
    if attempt.kept:
        figures = speedup(attempt.speedup, attempt.low, attempt.high)
        return Headline(f"Measured {figures} with {' '.join(attempt.kept)}", figures)
    if not attempt.trials:
        why = "what is left needs an edit" if attempt.left else "the job loses little that a setting could win back"
        return Headline(f"Nothing to try: {why}")
    if any(each.outcome == Outcome.FASTER and each.data == Data.DIFFERENT for each in attempt.trials):
        return Headline("Nothing is kept: what is faster changes the data", is_alarming=True)
    if all(each.speedup is None for each in attempt.trials):
        return Headline("Nothing is kept: no change could be measured")
    return Headline("Nothing is kept: no change is clearly faster")


def _about_the_kept(trial: Trial) -> Iterator[Paragraph]:
    runs = f"{counted(len(trial.after_ms), 'run')} with it and {len(trial.before_ms)} without"
    yield Paragraph(f"From {runs}, each timed over {counted(trial.steps, 'training step')}.", Tone.DIM)
    yield Paragraph(f"{trial.data.value}. {_about_the_data(trial)}".rstrip(), label="Data")
    yield from (Paragraph(note, Tone.DIM) for note in trial.notes)


def _about_another(trial: Trial) -> Iterator[Paragraph]:
    more = ["More runs would tell: raise --budget."] * (trial.outcome == Outcome.UNCLEAR and not trial.on_top_of)
    if sentences := " ".join(filter(None, [trial.problem, _about_the_data(trial), *trial.notes, *more])):
        is_wrong = trial.problem or trial.data == Data.DIFFERENT
        yield Paragraph(sentences, Tone.WARNING if is_wrong else Tone.DIM, _label(trial))


def _about_the_data(trial: Trial) -> str:
    if trial.loss_difference is None:
        return trial.data_reason or ""
    if not trial.loss_difference:
        return "The losses are identical."
    moved = f"{trial.loss_difference:.1%}" if trial.loss_difference >= 0.001 else f"{trial.loss_difference:.0e}"
    return (
        f"The losses match, to within {moved} of their size."
        if trial.losses_match
        else f"The losses differ by {moved} on average."
    )


def _label(trial: Trial) -> str:
    return "+ " * bool(trial.on_top_of) + " ".join(trial.change)


def _trials(attempt: Attempt) -> Table:
    def row(trial: Trial) -> Row:
        interval = Cell(f"{trial.low:.2f}-{trial.high:.2f}", trial.low) if trial.low and trial.high else cells.NOTHING
        is_checked = trial.data != Data.UNKNOWN or trial.data_reason
        verdict = "kept" if trial.is_kept else _OUTCOMES[trial.outcome]
        return _label(trial), cells.speedup(trial.speedup), interval, trial.data.value if is_checked else "-", verdict

    return Table(["change", "speed-up", "99% interval", "data", ""], list(map(row, attempt.trials)))


def _edits(attempt: Attempt) -> Iterator[Section]:
    parts: list[Part] = [Code(each.text, Tone.ADVICE, _place(each)) for each in attempt.edits]
    by_hand = [each for each in attempt.edits if not each.is_in_patch]
    if attempt.patch:
        label = "Apply those in your code" if by_hand else "Apply it"
        parts.append(Code(f"git apply {shlex.quote(attempt.patch)}", label=label, language="sh"))
    elif len(by_hand) < len(attempt.edits):
        parts.append(Paragraph("--patch FILE writes that as a diff.", Tone.DIM))
    if parts:
        yield Section("The edit", parts, id="edit")


def _place(edit: Edit) -> str:
    return place_of(Line(edit.file, edit.line or 0, "", is_users=True)) if edit.file else ""


def _what_is_left(attempt: Attempt) -> Iterator[Section]:
    parts = [
        Section(
            f"{each.title}: {percent(each.lost_s / attempt.loop_s)} of the loop",
            [*source_of(each), fix_paragraph(each.fix)],
            Tone.PLAIN,
        )
        for each in attempt.left
    ]
    if parts or attempt.kept:
        yield Section("What is left", parts or [Paragraph("No finding.")], id="left")


def _chart(attempt: Attempt) -> ChartGroup | None:
    if not (trials := [each for each in attempt.trials if each.speedup]):
        return None
    traces = []
    for name, colour, side in (("without", "--waiting", "before_ms"), ("with the change", "--accent", "after_ms")):
        runs = [
            (row, ms * len(each.before_ms) / sum(each.before_ms))
            for row, each in enumerate(trials)
            for ms in getattr(each, side)
        ]
        rows, shares = zip(*runs, strict=True)
        points = {
            "x": numbers([100 * share for share in shares]),
            "y": list(rows),
            "marker": {"color": colour, "size": 10},
        }
        hover = hovering([text(f"{percent(share)} of the time") for share in shares])
        traces.append({"name": name, "mode": "markers", "showlegend": True, **points, **hover})
    rows_axis, xaxis = labelled_rows(list(map(_label, trials))), {"ticksuffix": "%", "rangemode": "tozero"}
    figure = figure_of(traces, 110 + 36 * len(trials), xaxis=xaxis, yaxis=rows_axis)
    return ChartGroup(
        "runs", "Every run", "Time for the same training work. Further left is faster.", [Chart("", figure)]
    )
