"""Gives each name of the user's a number, and writes it once."""

from __future__ import annotations

import itertools

from unstall.store import notes
from unstall.store.writer import Writer

# A name made afresh for every step or sample must not fill the job's memory.
MAX_NAMES = 4096
MAX_LENGTH = 200
OVERFLOW = "(further names)"


class NameTable:
    def __init__(self, writer: Writer) -> None:
        self.texts: dict[int, str] = {}
        self._writer = writer
        self._ids = itertools.count(1)
        self._numbers: dict[str, int] = {}

    def number(self, name: object) -> int:
        text = str(name)[:MAX_LENGTH]
        if text not in self._numbers and len(self._numbers) >= MAX_NAMES:
            text = OVERFLOW
        number = self._numbers.get(text)
        if number is None:
            number = next(self._ids)
            self.texts[number] = text
            self._writer.note(notes.Name(number, text))
            number = self._numbers.setdefault(text, number)
        return number
