"""Advice for what is hard to bring about for real, on runs built by hand."""

import pytest
from support.jobs import Loading
from support.recordings import job_of, report_of

from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.frameworks import for_frameworks
from unstall.diagnosis.remainder import Portion
from unstall.messages import message
from unstall.results.findings import Finding
from unstall.settings import Setting
from unstall.store import tables
from unstall.timeline import facts
from unstall.timeline.stacks import Line

UNCHANGED = "Copy the data to a local disk, or keep it after the first epoch: unstall.pipeline"
STREAMING = {"predownload": 64, "has_remote": True, "cache_limit": 10**9, "bytes": 5 * 10**9, "batch_size": 8}


def build(library, facts, rank=None, **settings):
    settings |= {"iterable": True, "library": library, "library_facts": facts}
    return Loading([1] * 8, rank=rank, settings=settings).build(100 + 100 * (rank[0] if rank else 0))


def finding_for(cause, rank, function="_each_sample_id", settings=()):
    profile = Profile()
    profile.add((Line("/site-packages/streaming/base/dataset.py", 1, function),), 0, 1)
    fix = Fix(message("sample_io.fix"), Gain(2, 2, 2), settings=settings)
    found = Attribution(cause, message("checkpoint.title"), 1, Portion(), profile, [], fix, "Rows", 0)
    return Finding.of(for_frameworks(found, job_of(rank).lead))


@pytest.mark.parametrize(
    ("cause", "function", "facts", "advice"),
    [
        ("epoch_refill", "_each_sample_id", {}, "Raise cache_limit above 5"),
        ("worker_startup", "_each_sample_id", {}, "Raise cache_limit above 5"),
        ("epoch_refill", "_each_sample_id", {"cache_limit": 6 * 10**9}, "Set an epoch_size"),
        ("epoch_refill", "_get_work", {}, "Set an epoch_size"),
        ("worker_startup", "_get_work", {}, UNCHANGED),
        ("epoch_tail", "__iter__", {}, "It waits for its look-ahead thread"),
        ("sample_io", "_each_sample_id", {}, "StreamingDataset(predownload=256)"),
        ("sample_io", "prepare_shard", {}, "Raise cache_limit from 1"),
        ("sample_io", "get_item", {}, UNCHANGED),
    ],
)
def test_streaming_advice_follows_where_the_wait_is(cause, function, facts, advice):
    assert finding_for(cause, build("streaming", STREAMING | facts), function).fix.startswith(advice)


def test_a_prediction_stays_only_with_the_fix_that_it_is_for():
    assert finding_for("sample_io", build("streaming", STREAMING)).speedup is None
    found = finding_for("sample_io", build("streaming", STREAMING), settings=[Setting("num_workers", 4)])
    assert (found.fix.startswith("num_workers=4; or: StreamingDataset(predownload"), found.speedup) == (True, 2)


def test_a_cache_that_evicts_is_mentioned_when_later_epochs_wait_for_shards():
    settings = {"iterable": True, "library": "streaming", "library_facts": STREAMING}
    assert "above 5" in finding_for("sample_io", Loading([1] * 8, epochs=2, settings=settings).build()).fix


def test_shards_on_a_fuse_mount_become_the_remote():
    rank = build("streaming", STREAMING)
    for worker in rank.others:
        worker.writer.note(facts.Blocker("fuse", "/mnt/bucket"))
        for ms in range(100):
            worker.add(tables.BLOCKED_ON, time=rank.now - ms, blocker=0)
    assert "under /mnt/bucket as `remote`" in finding_for("sample_io", rank, "get_item").fix


@pytest.mark.parametrize(
    ("library", "cause", "advice"),
    [
        ("webdataset", "idle_workers", "a multiple of 2 shards"),
        ("webdataset", "epoch_refill", "shuffle(initial="),
        ("webdataset", "sample_io", "WebDataset(cache_dir="),
        ("datasets", "epoch_refill", "shuffle(buffer_size="),
        ("ray", "epoch_refill", "materialize()"),
        (None, "epoch_refill", UNCHANGED),
    ],
)
def test_other_libraries(library, cause, advice):
    assert advice in finding_for(cause, build(library, {})).fix


@pytest.mark.parametrize(("accelerate", "hazards"), [("shard", ["split_twice"]), (None, [])])
def test_a_streaming_dataset_that_accelerate_splits_again(accelerate, hazards):
    ranks = [build("streaming", STREAMING, (rank, 2), accelerate=accelerate) for rank in range(2)]
    assert [hazard.cause for hazard in report_of(*ranks).hazards] == hazards
