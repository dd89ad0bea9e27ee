"""Recordings of format version 1, which every release must open whole. Never make them anew.

The folders are real jobs, but for `v1-capped`, which was built by hand with that format's writer. So was
`v1-every-kind.rec`: it has each note and table once, and the value in a table's nth column is n. The JSON files hold
what the release that wrote them reported, and its names for the columns.
"""

import dataclasses
import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import unstall
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.reader import parse

DATA = Path(__file__).parent / "data"
REPORTS, COLUMNS = (json.loads((DATA / f"v1-{name}.json").read_text()) for name in ("reports", "columns"))
NEWER_CAUSES = ("input", "unexplained")  # of time that the release left without an owner
FILES = sorted(DATA.rglob("*.rec"))


def test_it_opens_and_says_what_it_said():
    report = unstall.load(DATA / "v1").report()
    assert (report.complete, report.steps, report.updates, report.pulls, report.exit_code) == (True, 20, 20, 20, 0)
    assert (report.loop_s, report.ledger["backward"]) == pytest.approx((1.244927, 0.015726), abs=1e-6)
    assert [(span.name, span.calls) for span in report.spans] == [("read", 80)]
    assert (report.loaders[0].samples, report.loaders[0].workers[0].batches) == (80, 20)
    assert (report.findings[0].cause, report.findings[0].where.source) == ("sample_io", "time.sleep(0.01)")


@pytest.mark.parametrize("run", REPORTS)
def test_the_main_figures_are_those_of_the_release_that_recorded_it(run):
    report = unstall.load(DATA / run).report().to_dict()
    report |= {
        "layers": [each["name"] for each in report["layers"]],
        "hangs": any(each["cause"] == "hang" for each in report["hazards"]),
        "first_finding": [each["cause"] for each in report["findings"] if each["cause"] not in NEWER_CAUSES][:1],
        "traced": report["trace"] is not None,
    }
    expected = dict(REPORTS[run])
    assert [[each["name"], each["calls"]] for each in report["spans"]] == expected.pop("spans")
    for key, value in expected.items():
        # That release did not count the end of a copy as lost.
        assert report[key] == pytest.approx(value, abs=1e-3 if report["device"] != "cpu" else 1e-6), key


def stored(data):
    """The fields of a file's notes by tag, and the size of its other blocks by kind, without the reader."""
    fields, sizes, start = defaultdict(list), Counter(), fmt.FILE_HEADER.size
    while start < len(data):
        kind, _, length = fmt.BLOCK_HEADER.unpack_from(data, start)
        start += fmt.BLOCK_HEADER.size
        if kind == fmt.NOTES:
            for tag, values in map(json.loads, data[start : start + length].splitlines()):
                fields[tag].append(values)
        elif kind != fmt.END:
            sizes[kind] += length
        start += length + fmt.CHECKSUM.size
    return fields, sizes


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_no_record_and_no_field_is_dropped(path):
    log, (fields, sizes) = parse(path.read_bytes(), path.name), stored(path.read_bytes())
    assert log.damage is None
    for tag, written in fields.items():
        for values, note in zip(written, log.notes(notes.KINDS[tag]), strict=True):
            assert values.items() <= dataclasses.asdict(note).items()
    assert sum(len(log.marks(thread)) for thread in log.threads(fmt.MARKS)) * fmt.MARK_SIZE == sizes.pop(fmt.MARKS, 0)
    assert {kind: len(log.rows(tables.TABLES[kind])) * tables.TABLES[kind].row_size for kind in sizes} == sizes


def test_every_column_keeps_its_name_its_place_and_its_type():
    log = parse((DATA / "v1-every-kind.rec").read_bytes(), "file")
    for kind, names in COLUMNS.items():
        table = tables.TABLES[int(kind)]
        for number, name in enumerate(names, start=1):
            unit = 1e-9 if table.columns[name] in tables.STRUCT_CODES else 1
            expected = True if table.columns[name] == "?" else number * unit
            assert getattr(log.rows(table), name).tolist() == [expected], (kind, name)
