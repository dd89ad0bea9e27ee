"""Terminal output taken apart, so that a page or Markdown shows the same tables with no second copy of their code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: str  # in rich's words, such as "dim" or "bold yellow"
    is_code: bool = False


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    is_figure: list[bool]  # for each column
    rows: list[list[str]]


@dataclass(frozen=True)
class Block:
    title: str
    parts: list[Paragraph | Grid] = field(default_factory=list)


def blocks_of(output: Iterable[RenderableType]) -> list[Block]:
    """A bold line that opens the output or follows a blank one begins a block."""
    blocks, follows_blank = [Block("")], True
    for item in _flattened(output):
        if isinstance(item, Table):
            blocks[-1].parts.append(_grid(item))
        elif follows_blank and item.plain and str(item.style).startswith("bold"):
            blocks.append(Block(item.plain))
        elif item.plain:
            is_code = bool(item.no_wrap) or "\n" in item.plain
            blocks[-1].parts.append(Paragraph(item.plain.strip(), str(item.style), is_code))
        follows_blank = isinstance(item, Text) and not item.plain
    return [block for block in blocks if block.title or block.parts]


def _flattened(output: Iterable[RenderableType]) -> Iterator[Text | Table]:
    for item in output:
        if isinstance(item, Padding):
            yield from _flattened([item.renderable])
        elif isinstance(item, Group):
            yield from _flattened(item.renderables)
        else:
            yield item if isinstance(item, Text | Table) else Text(str(item))


def _grid(table: Table) -> Grid:
    columns = table.columns
    return Grid(
        [str(column.header) for column in columns],
        [column.justify == "right" for column in columns],
        [list(map(str, row)) for row in zip(*(column.cells for column in columns), strict=True)],
    )
