"""Files that no writer of ours made."""

import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstall import UnstallError, load
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.reader import parse
from unstall.store.writer import Writer
from unstall.timeline import facts

VALUES = {
    "?": st.booleans(),
    tables.INSTANT: st.integers(0, 2**52),
    **dict.fromkeys([tables.DURATION, tables.TOTAL, "f", "d"], st.integers(0, 2**24)),
    **{code: st.integers(0, 2**bits - 1) for code, bits in {"B": 8, "H": 16, "I": 32}.items()},
    **{code: st.integers(-(2**bits), 2**bits - 1) for code, bits in {"b": 7, "h": 15, "i": 31, "q": 63}.items()},
}
ROWS = st.sampled_from(list(tables.TABLES.values())).flatmap(
    lambda table: st.tuples(st.just(table), st.integers(0, 2), st.tuples(*map(VALUES.get, table.columns.values())))
)


def file_of(flushes):
    writer = Writer("", notes.Process("host", 7, 1, 0.0), origin=0)
    data = fmt.file_header(0)
    for rows in flushes:
        for table, thread, values in rows:
            writer.stream(thread).add(table, *values)
        data += writer.drain()
    return data + writer.drain(last=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(ROWS, max_size=6), max_size=4))
def test_every_table_comes_back_as_it_was_written(flushes):
    log, written = parse(file_of(flushes), "file"), [row for rows in flushes for row in rows]
    assert (log.ended, log.damage) == (True, None)
    for table, thread in {row[:2] for row in written}:
        expected = [values for *key, values in written if key == [table, thread]]
        for place, (name, code) in enumerate(table.columns.items()):
            unit = 1e-9 if code in tables.STRUCT_CODES else 1
            assert getattr(log.rows(table, thread), name).tolist() == [values[place] * unit for values in expected]


def test_no_changed_byte_gives_a_wrong_row():
    data = file_of([[(tables.STEPS, 1, (number * 10**9, False))] for number in range(3)])
    for place in range(fmt.FILE_HEADER.size, len(data)):
        log = parse(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :], "file")
        times = log.rows(tables.STEPS).time.round().tolist()
        assert times == [0, 1, 2][: len(times)]
        assert not log.ended


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        (fmt.BLOCK_HEADER.pack(fmt.MARKS, 0, 2**32 - 1), f"limit of {fmt.MAX_PAYLOAD}"),
        (fmt.block(fmt.NOTES, 0, notes.encode(facts.Placement(0, 10**15))), "world_size"),
        (fmt.block(fmt.NOTES, 0, notes.encode(facts.LoaderSettings(0, "Rows", num_workers=-1))), "num_workers"),
        (fmt.block(fmt.NOTES, 0, notes.encode(notes.Exit(0, 10**400))), "malformed"),
        (fmt.block(fmt.NOTES, 0, notes.encode(notes.Process("host", 1, 1, float("nan")))), "malformed"),
        (fmt.block(fmt.NOTES, 0, b"[" * 100_000), "malformed"),
        (fmt.block(tables.STEPS.kind, 0, b"four"), "whole rows"),
    ],
    ids=["length", "ranks", "workers", "huge", "nan", "nested", "rows"],
)
def test_a_claim_past_a_limit_is_damage_and_allocates_nothing(blocks, words):
    tracemalloc.start()
    damage = parse(fmt.file_header(0) + blocks, "its-name").damage
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "its-name" in damage
    assert words in damage
    assert peak < 5e6


def test_too_many_threads_are_damage(monkeypatch):
    monkeypatch.setattr(fmt, "MAX_THREADS", 3)
    log = parse(fmt.file_header(0) + b"".join(fmt.block(fmt.MARKS, n, bytes(8)) for n in range(9)), "file")
    assert "more threads" in log.damage
    assert log.threads(fmt.MARKS) == [0, 1, 2]


@pytest.mark.parametrize(("size", "words"), [(fmt.MAX_FILE + 1, "larger than"), (fmt.MAX_FILE, "not an unstall")])
def test_a_huge_file_is_refused_unread(tmp_path, size, words):
    (tmp_path / "huge.rec").touch()
    os.truncate(tmp_path / "huge.rec", size)  # a hole, which takes no room
    with pytest.raises(UnstallError, match=f"huge.rec is {words}"):
        load(tmp_path).report()


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.rec")
    with pytest.raises(UnstallError, match=r"pipe\.rec is not"):
        load(tmp_path).report()
