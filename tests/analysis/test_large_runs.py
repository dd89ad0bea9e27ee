"""What is done only for large runs, with the limit lowered so that small ones qualify."""

import json
import os

import pytest
from support.jobs import Loading
from support.recordings import report_of, save

import unstall
from unstall.analysis import job
from unstall.report.exports import write_export
from unstall.sources.recorded.run import open_run
from unstall.store import format as fmt


def ranks(costs_ms, in_group=True):
    """Two on each host."""
    built = []
    for rank, ms in enumerate(costs_ms):
        loading = Loading([ms] * 12, epochs=2, rank=(rank, len(costs_ms), 0, in_group))
        built.append(loading.build(100 * rank + 100, host=f"host{rank // 2}"))
    return built


def rounded(report):
    return json.loads(json.dumps(report.to_dict()), parse_float=lambda text: round(float(text), 6))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(job, "LARGEST_HELD_BYTES", 0)
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)


def test_the_report_and_the_page_do_not_depend_on_what_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    run = unstall.load(save(tmp_path / "run", *ranks(range(30, 36))))
    whole = run.report()
    monkeypatch.setattr(job, "LARGEST_HELD_BYTES", 0)
    assert rounded(run.report()) == rounded(whole)
    assert run.report().to_html() == whole.to_html()
    assert whole.findings[0].cause == "sample_io"


def test_every_late_rank_is_named_however_many_there_are(tmp_path, as_if_large):
    costs = [60 if rank % 3 == 1 else 2 for rank in range(18)]
    found = unstall.load(save(tmp_path / "run", *ranks(costs))).report().findings[0]
    assert (found.cause, found.ranks) == ("sample_io", [1, 4, 7, 10, 13, 16])


def test_lines_stand_for_all_ranks_though_few_are_in_detail(monkeypatch):
    in_full = report_of(*ranks(range(30, 36))).lines["input"][0]
    monkeypatch.setattr(job, "RANKS_IN_DETAIL", 2)
    assert report_of(*ranks(range(30, 36))).lines["input"][0].lost_s == pytest.approx(in_full.lost_s, rel=0.01)


def test_what_is_appended_later_is_not_seen(tmp_path):
    rank = Loading([5] * 3, workers=0).build()
    rank.ended = False
    folder = save(tmp_path / "run", rank)
    opened = open_run(folder)
    rank.step()
    with open(next(folder.glob(f"*{fmt.SUFFIX}")), "ab") as file:
        file.write(rank.writer.drain())
    assert (job.analyse(opened).lead.step_count, job.analyse(open_run(folder)).lead.step_count) == (3, 4)


@pytest.mark.parametrize(
    ("spoil", "words"), [(os.remove, "cannot be read"), (lambda name: os.truncate(name, 30), "cut short")]
)
def test_a_file_that_goes_while_it_is_needed_is_named(tmp_path, as_if_large, spoil, words):
    folder = save(tmp_path / "run", *ranks([30] * 4))
    large = job.analyse(open_run(folder))
    spoil(next(folder.glob("host0-100-*")))
    with pytest.raises(unstall.UnstallError, match=rf"host0-100-.*{words}"):
        list(large.each())


@pytest.mark.parametrize("format", ["csv", "trace"])
def test_an_export_has_every_rank(tmp_path, as_if_large, format):
    large = job.analyse(open_run(save(tmp_path / "run", *ranks([30] * 6))))
    text = write_export(large, format, tmp_path / "out")[-1].read_text()
    assert "\n5," in text or "rank 5" in text
