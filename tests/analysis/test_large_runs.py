"""What is done only for large runs, with the limits lowered so that small ones qualify."""

import json
import os

import pytest
from support.jobs import Loading
from support.recordings import report_of, save

import unstall
from unstall.analysis import arrays, job
from unstall.report.exports import write_export
from unstall.store import reader, tables


def ranks(count):
    return [
        Loading([30 + rank] * 12, epochs=2, rank=(rank, count, 0, True)).build(100 * rank + 100)
        for rank in range(count)
    ]


def rounded(report):
    return json.loads(json.dumps(report.to_dict()), parse_float=lambda text: round(float(text), 6))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(reader, "LARGEST_HELD_BYTES", 0)


def test_the_report_does_not_depend_on_chunks_or_on_what_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    run = unstall.load(save(tmp_path / "run", *ranks(6)))
    whole = run.report()
    monkeypatch.setattr(reader, "LARGEST_HELD_BYTES", 0)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 97)
    monkeypatch.setattr(arrays, "_CHUNK_ROWS", 11)
    monkeypatch.setattr(arrays, "FEW_ROWS", 1)
    assert rounded(run.report()) == rounded(whole)
    assert whole.findings[0].cause == "sample_io"


def test_only_the_ranks_in_detail_are_read_twice(tmp_path, monkeypatch, as_if_large):
    read, build = [], job.build_trainer
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    monkeypatch.setattr(job, "build_trainer", lambda log, workers: read.append(log.process.pid) or build(log, workers))
    unstall.load(save(tmp_path / "run", *ranks(6))).report()
    assert read == [100, 200, 300, 400, 500, 600, 500, 600]


def test_lines_stand_for_all_ranks_though_few_are_in_detail(monkeypatch):
    in_full = report_of(*ranks(6)).lines["input"][0]
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    assert report_of(*ranks(6)).lines["input"][0].lost_s == pytest.approx(in_full.lost_s, rel=0.01)


def test_what_is_appended_later_is_not_seen(tmp_path, as_if_large):
    trainer = Loading([5] * 3, workers=0).build()
    trainer.ended = False
    folder = save(tmp_path / "run", trainer)
    (log,) = reader.read_run(folder).logs
    trainer.pull(0)
    with open(log.name, "ab") as file:
        file.write(trainer.writer.drain())
    assert (len(log.rows(tables.NEXT_CALLS)), len(reader.read_run(folder).logs[0].rows(tables.NEXT_CALLS))) == (4, 5)


@pytest.mark.parametrize(
    ("spoil", "words"), [(os.remove, "no longer"), (lambda name: os.truncate(name, 30), "cut short")]
)
def test_a_file_that_goes_while_it_is_needed_is_named(tmp_path, as_if_large, spoil, words):
    (log,) = reader.read_run(save(tmp_path / "run", Loading([5] * 3, workers=0).build())).logs
    spoil(log.name)
    with pytest.raises(unstall.UnstallError, match=rf"100\.rec .*{words}"):
        log.rows(tables.NEXT_CALLS)


@pytest.mark.parametrize("format", ["csv", "trace"])
def test_an_export_has_every_rank_and_keeps_none_of_their_loaders(tmp_path, monkeypatch, as_if_large, format):
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    large = job.analyse(reader.read_run(save(tmp_path / "run", *ranks(6))))
    text = write_export(large, format, tmp_path / "out")[-1].read_text()
    assert "\n5," in text or "rank 5" in text
    assert not any("loaders" in vars(trainer) for trainer in large.trainers)
