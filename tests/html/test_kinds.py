"""A page of each kind of job and result, in real Chromium."""

import contextlib
import dataclasses
import re

import pytest
from analysis.test_endings import standing
from device.test_findings import Queueing
from exports.browser import opened
from exports.sample_runs import HOSTILE, SPELLED_OUT, long_run
from ranks.test_sync_intervals import in_lockstep
from support.jobs import Loading
from support.recordings import save
from support.traces import training

import unstall
from unstall.experiments.trials.results import Attempt, Data, Edit, Outcome, Trial
from unstall.report.documents.trials import attempt_document
from unstall.report.renderers.page import to_page
from unstall.timeline.codes import Activity


@pytest.fixture
def shown(browser, tmp_path):
    """Takes a page's text, a trace's path, or ranks."""

    def show(first, *others):
        if not isinstance(first, str):
            source = first if hasattr(first, "suffix") else save(tmp_path / "run", first, *others)
            first = unstall.load(source).report().to_html()
        (tmp_path / "page.html").write_text(first, encoding="utf-8")
        page = stack.enter_context(opened(browser, tmp_path / "page.html"))
        page.wait_for_selector("html[data-drawn]")
        for figure in page.locator("figure:visible").all():
            assert figure.locator(".trace path, .hm image").count() > 0, figure.get_attribute("id")
        return page

    with contextlib.ExitStack() as stack:
        yield show


def test_a_trial(shown):
    kept = Trial(["num_workers=4"], [], Outcome.FASTER, 2, 1.8, 2.2, Data.SAME, None, True, 0, True)
    kept = dataclasses.replace(kept, before_ms=[10, 10.2], after_ms=[5, 5.1], steps=100)
    failed = Trial([HOSTILE], [], Outcome.NOT_MEASURED, problem="The job crashed with MemoryError")
    edit = Edit(kept.change, "DataLoader(..., num_workers=4)", "train.py", 7, is_in_patch=True)
    attempt = Attempt(["python", "train.py"], 2, 1.8, 2.2, kept.change, [kept, failed], [edit], "fix.patch", [], 9, [])
    page = shown(to_page(attempt_document(attempt)))
    assert page.inner_text("h1") == "Measured 2.00x (1.80-2.20) with num_workers=4"
    assert all(each in page.inner_text("#summary") for each in ("losses are identical", SPELLED_OUT, "MemoryError"))
    assert all(each in page.inner_text("#edit") for each in ("train.py:7", "git apply fix.patch"))
    assert page.locator("#runs .point").count() == 4


def test_a_trace(shown, tmp_path):
    training().save(tmp_path / "trace.json")
    page = shown(tmp_path / "trace.json")
    assert "device" in page.locator("#steps figure:visible g.ytick").all_text_contents()
    assert "num_workers" in page.inner_text("#findings")


def test_an_accelerator(shown):
    rank = Queueing()
    for _ in range(100):
        rank.next_batch(rank.epoch, 10, line=10)
        rank.queue_step(20)
        rank.sync(line=30)
    page = shown(rank)
    assert page.locator("#stalls figure:visible g.ytick").all_text_contents()[:2] == ["device", "training process"]
    assert ":30" in page.inner_text(".finding")


def test_a_hang_comes_before_the_headline(shown):
    page = shown(standing(Loading([1] * 50, workers=0).build(), Activity.OTHER))
    assert page.inner_text("#hang h2") == "No step has finished for 20.0 s"
    assert page.locator("#hang").bounding_box()["y"] < page.locator("h1").bounding_box()["y"]


def test_many_ranks_name_the_late_one_and_whose_each_figure_is(shown):
    page = shown(*in_lockstep(200, pause=lambda rank, step: 300 * (rank == 137 and step % 10 == 5)))
    assert page.inner_text(".finding h2").startswith("1. Rank 137 is late.")
    assert "by the whole job" in page.inner_text(".finding .loss")
    assert "mean over ranks" in page.inner_text("#summary h2")
    assert "Rank 137" in page.inner_text("#ranks figcaption")
    assert "137" in page.inner_text("#ranks-tables")


def test_a_waiting_rank_says_for_whom(shown):
    page = shown(*in_lockstep(2, compute=lambda rank, step: 10 + 200 * (rank == 1 and step == 20)))
    assert re.match(r"Rank 0, .* collective wait\. It waited for rank 1\.", page.inner_text("#stalls figcaption"))


def test_the_curve_and_the_finding_give_one_figure(shown):
    page = shown(*(Loading([ms] * 100, rank=(n, 2)).build(pid=100 * n + 100) for n, ms in enumerate((5, 60))))
    assert page.inner_text(".gain b") in page.inner_text("#workers figcaption")


def test_a_long_run_keeps_its_one_stall(shown):
    page = shown(long_run(100_000, slow_step=77_777))
    assert page.locator("#stalls figcaption").first.inner_text().count("at step 77,777") == 1
