"""What is done only for large runs, of many ranks or many bytes."""

import json
import os
import re
import shutil

import pytest
from support.jobs import Loading
from support.recordings import report_of, save

import unstall
from unstall.analysis import job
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


def without_sizes(page):
    return re.sub(r"\d[\d.]{0,4} [kM]B", "", page).splitlines()


def enlarged(folder):
    """Readers skip the blocks of a kind that they do not know, but these make it a run of over 100 MB."""
    path = max(folder.iterdir())
    data, padding = path.read_bytes(), fmt.block(0xFFFF, 0, bytes(1 << 20)) * 100
    path.write_bytes(data[: fmt.FILE_HEADER.size] + padding + data[fmt.FILE_HEADER.size :])
    return folder


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run")


def test_the_report_and_the_page_do_not_depend_on_the_size_of_the_files(folder):
    small = unstall.load(save(folder, *ranks(range(30, 50)))).report()
    page = without_sizes(small.to_html())
    large = unstall.load(enlarged(folder)).report()
    assert rounded(large) | {"own_cost": None} == rounded(small) | {"own_cost": None}
    assert without_sizes(large.to_html()) == page
    assert small.findings[0].cause == "sample_io"


def test_every_late_rank_is_named_however_many_there_are(folder):
    costs = [60 if rank % 3 else 2 for rank in range(36)]
    found = unstall.load(enlarged(save(folder, *ranks(costs)))).report().findings[0]
    assert (found.cause, found.ranks) == ("sample_io", [rank for rank in range(36) if rank % 3])


def test_lines_stand_for_all_ranks_though_few_are_in_detail():
    report = report_of(*ranks(range(30, 70)))
    assert sum(line.lost_s for line in report.lines["input"]) == pytest.approx(report.lost["input"], rel=0.01)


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
def test_a_file_that_goes_while_it_is_needed_is_named(folder, spoil, words):
    large = job.analyse(open_run(enlarged(save(folder, *ranks([30] * 4)))))
    spoil(next(folder.glob("host0-100-*")))
    with pytest.raises(unstall.UnstallError, match=rf"host0-100-.*{words}"):
        list(large.each())


@pytest.mark.parametrize("format", ["csv", "trace"])
def test_an_export_has_every_rank(folder, tmp_path, format):
    large = unstall.load(enlarged(save(folder, *ranks([30] * 20))))
    text = large.export(format, tmp_path / "out")[-1].read_text()
    assert all(f"\n{rank}," in text or f"rank {rank} " in text for rank in range(20))
