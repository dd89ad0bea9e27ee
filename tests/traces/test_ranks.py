"""Several ranks, in a folder or merged into one file."""

import tempfile

import pytest
from pytest import approx
from support.traces import NCCL, Trace, training

import unstall
from unstall.analysis import job
from unstall.sources.traces import source

LATE = 2


def rank_trace(rank, **options):
    """All leave the collective together, and one joins it 50 ms late."""
    trace, ready = Trace(**options), 80 if rank == LATE else 30
    for at in (0, 100):
        trace.step(at, at + 100)
        trace.kernel("compute", at + 10, at + 10, at + ready)
        trace.kernel(NCCL, at + 11, at + ready, at + 90 + rank, stream=8)
        trace.mark("Optimizer.step#SGD.step", at + 95, at + 99)
    return trace


def assert_side_by_side(report):
    exposed = {device.rank: device.exposed_communication_s for device in report.devices}
    assert exposed == approx({0: 0.12, 1: 0.122, 2: 0.024})
    assert (report.straggler.rank, report.straggler.others_waited_s) == (LATE, approx(0.097))


@pytest.mark.parametrize("told_by", ["header", "name", "order"])
def test_a_folder_has_a_file_for_each_rank(tmp_path, told_by):
    for rank in range(3):
        header = {"distributedInfo": {"rank": rank, "world_size": 3}} if told_by == "header" else {}
        name = {"header": f"{9 - rank}", "name": f"{9 - rank}_rank{rank}", "order": f"host_{rank}.17.pt.trace"}[told_by]
        rank_trace(rank, **header).save(tmp_path / f"{name}.json.gz")
    assert_side_by_side(unstall.load(tmp_path).report())
    assert_side_by_side(unstall.load(*sorted(tmp_path.iterdir())).report())


@pytest.mark.parametrize("told_by", ["argument", "pid"])
def test_a_merged_file_holds_every_rank_though_their_correlations_collide(report_of, told_by):
    merged = Trace()
    for rank in range(3):
        trace = rank_trace(rank) if told_by == "argument" else rank_trace(rank, pid=500 + rank, device=rank)
        for event in trace.events if told_by == "argument" else ():
            event["args"]["rank"] = rank
        merged.events += trace.events
    assert_side_by_side(report_of(merged))


def test_large_ranks_are_parsed_once_and_not_all_held(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(job, "LARGEST_HELD_BYTES", 0)
    monkeypatch.setattr(source, "_HELD_BYTES", 0)
    monkeypatch.setattr(source, "_WORTH_KEEPING_BYTES", 0)
    files = [rank_trace(rank).save(tmp_path / f"rank{rank}.json") for rank in range(3)]
    assert_side_by_side(unstall.load(tmp_path).report())
    analysed = job.analyse(source.open_traces(tmp_path))
    for file in files:
        file.unlink()
    assert (len(analysed.detailed), analysed.map(lambda rank: rank.step_count)) == (1, [2, 2, 2])


def test_what_is_left_out_of_a_folder_is_said(tmp_path):
    training(2).save(tmp_path / "host_1.100.pt.trace.json")
    training(3).save(tmp_path / "host_1.200.pt.trace.json")
    (tmp_path / "config.json").write_text("{}")
    report = unstall.load(tmp_path).report()
    assert (report.ranks, report.steps) == (1, 3)
    assert "1 other trace" in report.notes[0] and "config.json" in report.notes[1]
