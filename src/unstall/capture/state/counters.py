"""The names, spans and counts of the user's own calls, and the totals of `unstall.snapshot()`, for one process."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from time import monotonic_ns
from typing import NamedTuple

from unstall.capture.accelerators.backend import Memory
from unstall.store import notes
from unstall.store.tables import COUNTS, SPAN_TOTALS, SPANS
from unstall.store.writer import Writer

# Shorter spans are only added up, so that one around every sample cannot flood the file.
SHORTEST_LISTED_NS = 1_000_000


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


class SpanSums(NamedTuple):
    calls: int = 0
    total_ns: int = 0
    own_ns: int = 0  # outside any span within it


class _OpenSpan:
    __slots__ = ("children_ns", "name", "start")

    def __init__(self, name: object) -> None:
        self.name = name
        self.children_ns = 0
        self.start = monotonic_ns()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[_OpenSpan] = []
        self.native_id = threading.get_native_id()


class Counters:
    def __init__(self, writer: Writer, names: NameTable) -> None:
        self._writer = writer
        self._names = names
        self._local = _PerThread()
        self._lock = threading.RLock()  # a signal handler or a finaliser may count too
        self._spans: dict[int, SpanSums] = {}
        self._counts: dict[int, float] = {}
        self._written: tuple[dict[int, SpanSums], dict[int, float]] = {}, {}

    def begin_span(self, name: object) -> None:
        self._local.open.append(_OpenSpan(name))

    def end_span(self, name: object) -> None:
        end, opened = monotonic_ns(), self._local.open
        # Coroutines and generators end theirs out of order; one that began before the recording is not there.
        depth = len(opened) - 1
        while depth >= 0 and opened[depth].name != name:
            depth -= 1
        if depth < 0:
            return
        span = opened.pop(depth)
        elapsed, number = end - span.start, self._names.number(name)
        is_recursive = False
        if depth:
            opened[depth - 1].children_ns += elapsed
            is_recursive = any(outer.name == name for outer in opened[:depth])
        with self._lock:
            calls, total, own = self._spans.get(number) or SpanSums()
            total += 0 if is_recursive else elapsed
            self._spans[number] = SpanSums(calls + 1, total, own + max(0, elapsed - span.children_ns))
        if elapsed >= SHORTEST_LISTED_NS:
            self._writer.stream(self._local.native_id).add(SPANS, number, span.start, end)

    def count(self, name: object, amount: float) -> None:
        number = self._names.number(name)
        with self._lock:
            self._counts[number] = self._counts.get(number, 0) + amount

    def totals(self) -> tuple[dict[int, SpanSums], dict[int, float]]:
        with self._lock:
            return self._spans.copy(), self._counts.copy()

    def write(self) -> None:
        """Adds a row for each total that has changed. Called on the writing thread."""
        now, stream = monotonic_ns(), self._writer.stream(0)
        written_spans, written_counts = self._written
        spans, counts = self._written = self.totals()
        for number, sums in spans.items() - written_spans.items():
            stream.add(SPAN_TOTALS, now, number, *sums)
        for number, total in counts.items() - written_counts.items():
            stream.add(COUNTS, now, number, total)


class Totals:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sums: Counter[str] = Counter()
        self.most_memory: dict[int, Memory] = {}  # by moment
        self.is_device_timed = True
        self.at_reset: Counter[object] = Counter()

    def add(self, **amounts: int) -> None:
        with self.lock:
            for name, amount in amounts.items():
                self.sums[name] += amount

    def note_memory(self, moment: int, memory: Memory) -> None:
        with self.lock:
            self.most_memory[moment] = Memory(*map(max, memory, self.most_memory.get(moment, memory)))
