"""Draws a document as text, and shows the progress of long work."""

from __future__ import annotations

import contextlib
import io
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import rich.table
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from unstall.report.document import (
    Bars,
    Code,
    Document,
    Headline,
    Paragraph,
    Part,
    Problem,
    Section,
    Source,
    Table,
    Tone,
    printable,
)

BAR_WIDTH = 34
_WIDTH_OF_A_FILE = 120
_REDRAWS_A_SECOND = 4  # drawing competes with the loader for a core
_STYLES = {
    Tone.PLAIN: "",
    Tone.DIM: "dim",
    Tone.STRONG: "bold",
    Tone.ADVICE: "green",
    Tone.WARNING: "yellow",
    Tone.ERROR: "red",
}


def show(file: IO[str], *items: Document | Part | str, width: int | None = None) -> None:
    """Print without the trailing spaces that layout adds, and whatever the file's encoding."""
    console = _console(file, width)
    with console.capture() as captured:
        for line in _Layout(console.options.ascii_only).items(items):
            console.print(line, soft_wrap=isinstance(line, Text) and bool(line.no_wrap))
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())
    if console.options.ascii_only:
        text = text.replace("µs", "us")
    file.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
    file.flush()


def to_text(*items: Document | Part, width: int | None = None) -> str:
    show(text := io.StringIO(), *items, width=width)
    return text.getvalue()


def tell(message: str) -> None:
    """One unwrapped line on standard error."""
    with contextlib.suppress(OSError):
        print(printable(f"unstall: {message}"), file=sys.stderr, flush=True)


def show_in_place(file: IO[str], screens: Iterable[Callable[[int], Document]]) -> None:
    """Each replaces the one before, and is made for the terminal's height at that moment."""
    console = _console(file)
    layout = _Layout(console.options.ascii_only)
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        for screen in screens:
            live.update(Group(*layout.document(screen(console.height))), refresh=True)


@contextlib.contextmanager
def spinner(file: IO[str]) -> Iterator[Callable[[str], None]]:
    with _console(file).status("Starting") as status:
        yield lambda news: status.update(_text(news))


@contextlib.contextmanager
def progress_bar(file: IO[str], label: str = "Loading") -> Iterator[Callable[[int, int], None]]:
    """Shown on a terminal only, and from the first batch on: until then the target's own output has the screen."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=_console(file), transient=True, refresh_per_second=_REDRAWS_A_SECOND)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if file.isatty():
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def _console(file: IO[str], width: int | None = None) -> Console:
    width = width or (None if file.isatty() else _WIDTH_OF_A_FILE)
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


class _Layout:
    def __init__(self, ascii_only: bool) -> None:
        self._full, self._empty = ("#", ".") if ascii_only else ("█", "░")

    def items(self, items: Iterable[Document | Part | str]) -> Iterator[RenderableType]:
        for item in items:
            if isinstance(item, Document):
                yield from self.document(item)
            else:
                yield from [_text(item)] if isinstance(item, str) else self._part(item, 0)

    def document(self, document: Document) -> Iterator[RenderableType]:
        for alert in document.alerts:
            yield from (*self._part(alert, 0), "")
        yield from _headline(document.headline)
        yield from self._parts(document.lead, 0)
        yield from self._parts(document.summary, 2, follows_text=True)
        verdict = [*document.verdict, *([Section("", document.notes)] if document.notes else [])]
        rest = [*document.details, *verdict] if document.ends_with_verdict else [*verdict, *document.details]
        yield from self._parts(rest, 0, follows_text=True)

    def _parts(self, parts: Sequence[Part], indent: int, follows_text: bool = False) -> Iterator[RenderableType]:
        for at, part in enumerate(parts):
            is_block = isinstance(part, Bars | Section | Problem) or (isinstance(part, Table) and bool(part.rows))
            if is_block and (at or follows_text):
                yield ""
            yield from self._part(part, indent)

    def _part(self, part: Part, indent: int) -> Iterator[RenderableType]:
        match part:
            case Paragraph():
                yield _indented(_labelled(part), indent, _STYLES[part.tone])
            case Code():
                line = _text(textwrap.indent(_labelled(part), " " * indent), _STYLES[part.tone])
                line.no_wrap = True
                yield line
            case Source():
                yield _indented(str(part.line), indent, "cyan")
                yield from (_indented(f"from {caller}", indent + 2, "dim") for caller in part.callers)
            case Table():
                yield from [_indented(part.caption, 2)] if part.caption else []
                yield from [_table(part)] if part.rows else []
            case Bars():
                yield from self._bars(part)
            case Section():
                yield from [_indented(part.title, indent, f"bold {_STYLES[part.tone]}")] if part.title else []
                yield from self._parts(part.parts, indent + 2 * bool(part.title))
            case Problem():
                yield _problem_title(part)
                gain = [Paragraph(str(part.gain), Tone.ADVICE, "Predicted")] if part.gain else []
                yield from self._parts([*part.parts, *gain, *part.afterword], indent + 3)

    def _bars(self, bars: Bars) -> Iterator[Text]:
        width = max(bars.label_width, *(len(bar.label) + 2 for bar in bars.bars))
        for bar in bars.bars:
            filled = round((bar.share.value or 0) * BAR_WIDTH)
            yield Text.assemble(
                _text(f"  {bar.label:{width}}"),
                (self._full * filled, "cyan" if bar.colour == bars.bars[0].colour else "yellow"),
                (self._empty * (BAR_WIDTH - filled), "dim"),
                f" {bar.share.text:>4}",
            )


def _headline(headline: Headline) -> Iterator[Text]:
    counts = f"   ({', '.join(map(str, headline.counts))})" if headline.counts else ""
    yield Text.assemble(_text(": ".join(filter(None, [headline.text, headline.detail])), "bold"), _text(counts))
    if below := "; ".join(filter(None, [", ".join(map(str, headline.rates)), *headline.conditions])):
        yield _text(below, "dim")


def _problem_title(problem: Problem) -> Text:
    if problem.kind is Problem.Kind.HAZARD:
        return _text(f"Hazard: {problem.title}", "bold magenta")
    if problem.kind is Problem.Kind.MINOR:
        return _text(f"Minor: {problem.title}: {problem.loss}")
    return _text(f"{problem.title}: ", "bold") + _text(problem.loss, "bold yellow")


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(table.headers))
    for header, is_figure in zip(table.headers, table.holds_figures, strict=True):
        drawn.add_column(_text(header), justify="right" if is_figure else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(_text(str(cell)) for cell in row))
    return drawn


def _labelled(part: Paragraph | Code) -> str:
    return f"{part.label}: {part.text}" if part.label else part.text


def _indented(text: str, by: int, style: str = "") -> Padding:
    return Padding(_text(text, style), (0, 0, 0, by), expand=False)


def _text(text: str, style: str = "") -> Text:
    """It can act neither as markup nor as a terminal escape."""
    return Text(printable(text), style=style)
