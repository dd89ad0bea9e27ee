"""Terminal output in which users' text stays text."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDTH_OF_A_FILE = 120


def make_console(file: IO[str]) -> Console:
    width = None if file.isatty() else _WIDTH_OF_A_FILE
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Text that cannot act as markup or as a terminal escape."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), style=style)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> Table:
    """A borderless table. Columns are figures, aligned right, except those in `left`."""
    result = Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(headers))
    for column, header in enumerate(headers):
        result.add_column(plain(header), justify="left" if column in left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def heading(text: str) -> list[RenderableType]:
    return ["", plain(text, "bold")]


def indented(text: str, by: int = 2, style: str = "") -> Padding:
    return Padding(plain(text, style), (0, 0, 0, by), expand=False)


def rest_in_json(rows: int, shown: int) -> list[RenderableType]:
    return [indented(f"...and {rows - shown:,} more, in --json", style="dim")] if rows > shown else []


def unbroken(text: str, style: str = "") -> Text:
    """A line to paste, which only the terminal may wrap."""
    line = plain(text, style)
    line.no_wrap = True
    return line


def show(file: IO[str], parts: Iterable[RenderableType]) -> None:
    """Print without the trailing spaces that layout adds, and whatever the file's encoding."""
    console = make_console(file)
    with console.capture() as captured:
        for part in parts:
            is_unbroken = isinstance(part, Text) and bool(part.no_wrap)
            console.print(part, soft_wrap=is_unbroken)
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())
    if console.options.ascii_only:
        text = text.replace("µs", "us")
    file.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
    file.flush()


def tell(message: str) -> None:
    """One unwrapped line on standard error."""
    with contextlib.suppress(OSError):
        print(plain(f"unstall: {message}").plain, file=sys.stderr, flush=True)
