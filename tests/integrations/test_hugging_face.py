from pathlib import Path

import pytest
from integrations.running import finding, is_at, loaders_of, record, torchrun

from unstall.analysis.job import analyse
from unstall.sources.recorded.run import open_run


def test_trainer_with_accumulation_and_evaluation():
    run = record("with_trainer.py", "indexed")
    assert run.report.updates == run.own.updates == 14
    assert (run.report.train_steps, run.report.eval_steps, run.report.pulls) == (40, 6, 46)
    assert loaders_of(run.report) == {"Reviews": (40, 160), "HeldOut": (6, 24)}
    found = finding(run.report, "no_workers")
    assert found.fix.startswith("TrainingArguments(dataloader_num_workers=")
    assert is_at(found.where, "parts.py", "the slow line")


def test_trainer_takes_a_setting_and_its_loaders_of_one_class_are_told_apart():
    run = record("with_trainer.py", "alike", settings=["num_workers=2"])
    assert [(each.batches, len(each.workers)) for each in run.report.loaders] == [(40, 2), (6, 2)]
    assert run.report.updates == run.own.updates


def test_trainer_loading_on_rank_0_alone():
    run = record("with_trainer.py", "streamed", launcher=torchrun())
    assert (run.report.ranks, run.report.updates, run.report.steps) == (2, run.own.updates, 18)
    found = finding(run.report, "no_workers")
    assert (found.ranks, found.loader) == ([0], "Feed")
    assert '"dispatch_batches": False' in found.fix


@pytest.mark.parametrize("case", ["indexed", "stateful"])
def test_accelerate_reads_ahead_and_takes_a_setting(case):
    run = record("with_accelerate.py", case, settings=["num_workers=2"])
    assert (run.report.updates, run.report.steps, run.report.pulls) == (run.own.updates, run.own.batches, 32)
    [loader] = run.report.loaders
    assert (loader.name, loader.samples, [each.batches for each in loader.workers]) == ("Reviews", 128, [16, 16])
    assert is_at(loader.created_at, "with_accelerate.py", "the user's loader")
    assert not analyse(open_run(Path("run"))).lead.loaders[0].settings.is_rebuilt


def test_accelerate_loading_on_rank_0_alone():
    run = record("with_accelerate.py", "dispatched", launcher=torchrun(), settings=["num_workers=2"])
    assert "the Feed loader is left unchanged" in run.said
    assert (run.report.updates, run.report.steps) == (run.own.updates, run.own.batches)
    assert [each.steps for each in run.report.by_rank] == [16, 16]
    assert loaders_of(run.report) == {"Feed": (32, 128)}
    found = finding(run.report, "sample_io")
    assert found.ranks == [0]
    assert "DataLoaderConfiguration(dispatch_batches=False)" in found.fix
    assert not run.report.hazards


def test_datasets_streaming_from_one_file():
    run = record("with_datasets.py", settings=["num_workers=3"])
    assert run.report.updates == run.report.steps == run.report.pulls == run.own.updates
    assert loaders_of(run.report) == {"IterableDataset": (48, 192)}
    found = finding(run.report, "idle_workers")
    assert "to_iterable_dataset(num_shards=3)" in found.fix
    assert "The dataset has 1 shard, and each goes to one worker." in found.evidence
    assert is_at(found.where, "with_datasets.py", "the slow line")
