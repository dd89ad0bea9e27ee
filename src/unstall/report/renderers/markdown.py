"""Draws a document in GitHub's Markdown, for an issue or a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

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
    printable,
)

# GitHub takes comments of up to 65,536 characters.
LONGEST = 60_000
# An underscore inside a word starts nothing, and a URL needs its "://" or "www." whole.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#!$]|(?<!\w)_+|_+(?!\w)|:(?=//|\w+:)|(?<=www)\.|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?: |$))")


def to_markdown(document: Document) -> str:
    """The details are collapsed, and are cut where they would not fit in a comment."""
    blocks = [
        *_blocks(document.alerts, 2),
        *_headline(document.headline),
        *_blocks([*document.lead, *document.summary, *document.verdict, *document.notes], 3),
    ]
    if document.details:
        blocks.append("<details><summary>Details</summary>")
        room = LONGEST - sum(len(block) + 2 for block in blocks)
        for section in document.details:
            text = "\n\n".join(_blocks([section], 4))
            if (room := room - len(text) - 2) < 0:
                blocks.append("The rest is in `unstall report`.")
                break
            blocks.append(text)
        blocks.append("</details>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def escaped(text: str) -> str:
    """One line that stays text. The joiner keeps an @ from calling on a person of that name."""
    line = _MARKUP.sub(lambda found: "".join("\\" + each for each in found[0]), " ".join(printable(text).split()))
    return _LIST_NUMBER.sub(r"\1\\", line).replace("@", "@&#8288;")


def _headline(headline: Headline) -> list[str]:
    groups = [headline.detail, *headline.origin, *headline.conditions], [*headline.counts, *headline.rates]
    lists = (", ".join(filter(None, map(str, group))) for group in groups)
    return [_heading(headline.text, 2), escaped("; ".join(filter(None, lists)))]


def _blocks(parts: Iterable[Part], level: int) -> Iterator[str]:
    for part in parts:
        match part:
            case Paragraph():
                yield f"**{escaped(part.label)}:** {escaped(part.text)}" if part.label else escaped(part.text)
            case Code():
                yield from [f"{escaped(part.label)}:"] if part.label else []
                yield _fenced(part.text, part.language)
            case Source():
                lines = [*reversed(part.callers), part.line]
                yield _fenced("\n".join(f"# {line.place}\n{line.code}" for line in lines), "python")
            case Table():
                yield from [escaped(part.caption)] if part.caption else []
                yield from [_table(part)] if part.rows else []
            case Bars():
                yield _table(Table(["", "time", "share"], [(bar.label, bar.time, bar.share) for bar in part.bars]))
            case Section():
                yield from [_heading(part.title, level)] if part.title else []
                yield from _blocks(part.parts, level + 1)
            case Problem():
                yield from _problem(part, level)


def _problem(problem: Problem, level: int) -> Iterator[str]:
    if problem.kind is Problem.Kind.MINOR:
        yield escaped(f"Minor: {problem.title}: {problem.loss}")
        return
    yield _heading(f"Hazard: {problem.title}" if problem.kind is Problem.Kind.HAZARD else problem.title, level)
    yield from [f"**{escaped(problem.loss)}.**"] if problem.loss else []
    gain = [Paragraph(str(problem.gain), label="Predicted")] if problem.gain else []
    yield from _blocks([*problem.parts, *gain, *problem.afterword], level + 1)


def _heading(text: str, level: int) -> str:
    return f"{'#' * level} {escaped(text)}"


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{printable(code)}\n{fence}"


def _table(table: Table) -> str:
    rule = ["---:" if is_figure else "---" for is_figure in table.holds_figures]
    headers, *rows = ([escaped(str(cell)) for cell in row] for row in (table.headers, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows))
