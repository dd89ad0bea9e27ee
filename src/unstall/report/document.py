"""What a result says, apart from how it is drawn.

All text here is plain and may be the user's, so each renderer escapes all of it.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With terminal escapes, and characters that reorder text, spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class Tone(enum.Enum):
    PLAIN = "plain"
    DIM = "dim"
    STRONG = "strong"
    ADVICE = "advice"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = Tone.PLAIN
    label: str = ""  # a word or two before it, such as "Fix"


@dataclass(frozen=True)
class Code:
    """Text to paste, into which no line break may be put."""

    text: str
    tone: Tone = Tone.PLAIN
    label: str = ""
    language: str = ""


@dataclass(frozen=True)
class SourceLine:
    place: str
    code: str

    def __str__(self) -> str:
        return f"{self.place}  {self.code}".rstrip()


@dataclass(frozen=True)
class Source:
    line: SourceLine
    callers: Sequence[SourceLine] = ()  # innermost first


@dataclass(frozen=True)
class Cell:
    """A figure in a table. Times are in seconds and sizes in bytes, so that values compare whatever the text's unit."""

    text: str
    value: float | None = None

    def __str__(self) -> str:
        return self.text


class Label(str):
    """A cell that leans on the rows above it. `alone` is what it reads once a table is sorted."""

    alone: str

    def __new__(cls, text: str, alone: str) -> Label:
        label = super().__new__(cls, text)
        label.alone = alone
        return label


def group_label(name: str, place: int) -> Label:
    """Shown in the first row of its group."""
    return Label("" if place else name, name)


Row = Sequence[Cell | str]


@dataclass(frozen=True)
class Table:
    """With no rows, only the caption is drawn."""

    headers: Sequence[str]
    rows: Sequence[Row]
    caption: str = ""

    @property
    def holds_figures(self) -> list[bool]:
        """For each column."""
        return [any(isinstance(row[at], Cell) for row in self.rows) for at in range(len(self.headers))]

    def cut_to(self, rows: int) -> list[Table | Paragraph]:
        """Its first rows, and a line that says where the rest are."""
        if len(self.rows) <= rows:
            return [self]
        rest = Paragraph(f"...and {len(self.rows) - rows:,} more, in --json", Tone.DIM)
        return [Table(self.headers, self.rows[:rows], self.caption), rest]


@dataclass(frozen=True)
class Bar:
    label: str
    colour: str  # a name from the page's style sheet
    time: Cell
    share: Cell


@dataclass(frozen=True)
class Bars:
    """The parts of a whole. The first, and any of its colour, are the useful ones."""

    title: str
    bars: Sequence[Bar]
    label_width: int = 0  # at least, in characters


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part] = ()
    tone: Tone = Tone.STRONG  # of the title
    id: str = ""
    under: str = ""  # the id of the charts that a page puts it after


@dataclass(frozen=True)
class Gain:
    """A predicted speed-up."""

    figure: str
    range: str = ""

    def __str__(self) -> str:
        return f"{self.figure} ({self.range})" if self.range else self.figure


@dataclass(frozen=True)
class Problem:
    """A finding or a hazard. A renderer may collapse a minor one to its title."""

    class Kind(enum.Enum):
        FINDING = "finding"
        MINOR = "minor"
        HAZARD = "hazard"

    kind: Kind
    title: str
    parts: Sequence[Part]  # the line, the evidence and the fix
    loss: str = ""
    gain: Gain | None = None
    afterword: Sequence[Part] = ()  # side effects, and how to try the fix


Part = Paragraph | Code | Source | Table | Bars | Section | Problem


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]  # plotly's
    caption: str = ""
    swatch: str = ""  # a colour's name, shown on its tab


@dataclass(frozen=True)
class ChartGroup:
    id: str
    title: str
    lead: str
    charts: Sequence[Chart]
    has_tabs: bool = False  # one chart at a time; else side by side
    is_wide: bool = True


@dataclass(frozen=True)
class Stat:
    figure: str
    name: str

    def __str__(self) -> str:
        return f"{self.figure} {self.name}"


@dataclass(frozen=True)
class Headline:
    text: str
    key_figure: str = ""  # the part of the text to pick out
    is_alarming: bool = False
    detail: str = ""
    counts: Sequence[Stat] = ()
    rates: Sequence[Stat] = ()
    conditions: Sequence[str] = ()  # that the figures hold under
    origin: Sequence[str] = ()  # where and when, for a reader who was not there
    flags: Sequence[str] = ()  # reminders of what the document says at length


@dataclass(frozen=True)
class Document:
    """From `lead` to `details`, its fields are in the order of reading."""

    headline: Headline
    subject: str = ""
    alerts: Sequence[Section] = ()  # these come even before the headline
    lead: Sequence[Paragraph] = ()
    summary: Sequence[Part] = ()
    verdict: Sequence[Section | Problem] = ()
    notes: Sequence[Paragraph] = ()
    charts: Callable[[], Sequence[ChartGroup | None]] = list  # called only for a page, since it may take long
    details: Sequence[Section] = ()
    ends_with_verdict: bool = False  # on a terminal, where the last lines are those that stay in view
