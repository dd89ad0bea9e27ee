import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstall import UnstallError
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.reader import parse, read_run
from unstall.store.writer import BUFFER_BYTES, Writer
from unstall.timeline import facts

PROCESS = notes.Process("a host/with:odd letters", 7, 1, 0.0)


def written(tmp_path, flushes=3, last=True):
    writer = Writer(str(tmp_path), PROCESS, origin=0)
    for number in range(flushes):
        writer.stream(5).add(tables.STEPS, number * 10**9, False)
        writer.note(facts.DeviceInfo(f"device {number}"))
        writer.flush(last=last and number == flushes - 1)
    return next(tmp_path.iterdir())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**52), st.integers(0, 2**52))), st.text())
def test_what_is_written_is_read(rows, text):
    writer = Writer("", PROCESS, origin=0)
    writer.note(facts.Gpu(0, text, "model"))
    for row in rows:
        writer.stream(1).add(tables.TEARDOWNS, *row)
    log = parse(fmt.file_header(0) + writer.drain(last=True), "file")
    read = log.rows(tables.TEARDOWNS)
    assert read.epoch.tolist() == [row[0] for row in rows]
    assert read.end.tolist() == pytest.approx([row[2] / 1e9 for row in rows])
    assert (log.process, log.last(facts.Gpu).uuid, log.ended) == (PROCESS, text, True)


def test_unknown_durations_stay_unknown():
    writer = Writer("", PROCESS, origin=0)
    writer.stream(1).add(tables.SENDS, 0, 0, 0, 0, math.nan)
    assert math.isnan(parse(fmt.file_header(0) + writer.drain(), "file").rows(tables.SENDS).cpu[0])


def test_a_file_cut_at_any_byte_gives_its_prefix(tmp_path):
    data = written(tmp_path).read_bytes()
    logs = [parse(data[:length], "file") for length in range(len(data) + 1)]
    counts = [len(log.rows(tables.STEPS)) for log in logs]
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}
    assert not any(log.damage for log in logs)
    assert [log.ended for log in logs] == [False] * len(data) + [True]


def test_a_file_can_be_read_while_it_is_written(tmp_path):
    written(tmp_path, last=False)
    (log,) = read_run(tmp_path).logs
    assert (len(log.rows(tables.STEPS)), log.ended) == (3, False)


def test_damage_names_the_file_and_keeps_what_came_before(tmp_path):
    path = written(tmp_path)
    data = bytearray(path.read_bytes())
    data[data.index(b"device 2")] ^= 1
    path.write_bytes(data)
    recording = read_run(tmp_path)
    assert path.name in recording.damage[0]
    assert len(recording.logs[0].rows(tables.STEPS)) == 2


def test_a_newer_format_names_both_versions(tmp_path):
    (tmp_path / "new.rec").write_bytes(fmt.FILE_HEADER.pack(fmt.MAGIC, fmt.VERSION + 1, 0))
    with pytest.raises(UnstallError, match=f"version {fmt.VERSION + 1}.*up to {fmt.VERSION}"):
        read_run(tmp_path)


def test_kinds_and_fields_from_a_later_release_are_passed_over():
    later = b'["Weather",{"rain":1}]\n["Device",{"name":"cpu","colour":"red"}]\n'
    log = parse(fmt.file_header(0) + fmt.block(fmt.NOTES, 0, later) + fmt.block(999, 0, b"abc"), "file")
    assert (log.notes(facts.DeviceInfo), log.damage) == ([facts.DeviceInfo("cpu")], None)


@pytest.mark.parametrize("line", [b"[1", b'["Rank",{"rank":"0","world_size":1}]', b'["Rank",{}]', b"3"])
def test_a_malformed_note_is_damage(line):
    assert "malformed" in parse(fmt.file_header(0) + fmt.block(fmt.NOTES, 0, line), "file").damage


def test_a_stuck_disk_costs_bounded_memory_and_is_counted():
    writer = Writer("", PROCESS, origin=0)
    offered = BUFFER_BYTES // tables.STEPS.row_size + 500
    for number in range(offered):
        writer.stream(1).add(tables.STEPS, number, False)
    log = parse(fmt.file_header(0) + writer.drain(), "file")
    assert log.last(notes.Gap).records > 0
    assert len(log.rows(tables.STEPS)) + log.last(notes.Gap).records == offered
