import time

import numpy as np
import pytest
import torch
from support.models import Rows, Stream, batches, train
from torch.utils.data import DataLoader, Subset


def first_values(loader, epochs, stop_after=None):
    seen = []
    for _ in range(epochs):
        for number, batch in enumerate(loader, 1):
            seen.append(int(batch[0, 0]))
            if number == stop_after:
                break
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "persistent_workers": True, "stop_after": 3},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_each_pull_is_linked_to_the_batch_that_it_got(recorded, options):
    options = dict(options)
    stop_after = options.pop("stop_after", None)
    if "in_order" in options and not hasattr(DataLoader([]), "in_order"):
        pytest.skip("this torch has no in_order")
    loader = DataLoader(Rows(8, slow={2: 0.1}), batch_size=1, shuffle=True, **options)
    with recorded() as run:
        seen = first_values(loader, 2, stop_after)
    (found,) = run.rank.loaders
    assert found.batches.slowest_index[found.delivered.batch].tolist() == seen
    assert len(found.epochs) == 2


def test_an_iterables_batches_are_counted_by_worker(recorded):
    with recorded() as run:
        first_values(DataLoader(Stream(10), batch_size=2, num_workers=2), 2)
    (loader,) = run.summary.loaders
    assert (loader.samples, [worker.batches for worker in loader.workers]) == (20, [6, 6])


def test_a_batch_is_taken_apart(recorded):
    def collate(rows):
        time.sleep(0.04)
        return {"x": torch.stack(rows), "extra": [torch.zeros(100), np.zeros(10, dtype=np.uint8)]}

    with recorded() as run:
        list(DataLoader(Rows(16, 0.01, slow={9: 0.3}), batch_size=4, num_workers=1, collate_fn=collate))
    (loader,) = run.summary.loaders
    batch = loader.batch
    assert (batch.samples, batch.tensors, batch.bytes) == (4, 2, 64 + 400 + 10)
    assert 40 <= batch.collate_ms < batch.fetch_ms - 100
    assert batch.blocked_ms > 100 > batch.on_cpu_ms
    assert batch.send_ms > 0 < batch.receive_ms
    assert (loader.slowest_samples[0].index, loader.slowest_samples[0].worker) == (9, 0)
    assert run.summary.lines["input"][0].where.source.endswith("# reads a row")


def test_a_slow_sampler_is_timed_and_named(recorded):
    def indices():
        for index in range(6):
            time.sleep(0.05)
            yield [index]

    with recorded() as run:
        list(DataLoader(Rows(6), batch_sampler=indices()))
    assert run.summary.loaders[0].batch.sampler_ms >= 50
    assert run.summary.lines["input"][0].where.function == "indices"


def test_an_epoch_boundary_is_taken_apart(recorded):
    class Lingers(Stream):
        def __iter__(self):
            yield from super().__iter__()
            time.sleep(0.3)

    def connect(_):
        time.sleep(0.6)

    with recorded() as run:
        first_values(DataLoader(Lingers(4), batch_size=2, num_workers=1, worker_init_fn=connect), 2)
    for epoch in run.summary.loaders[0].epochs:
        assert epoch.boundary.worker_ready_s > 0.4
        assert epoch.boundary.tail_s > 0.15
        assert epoch.boundary.teardown_s > 0 < epoch.boundary.iter_s
    assert [hot.where.function for hot in run.summary.lines["epoch_boundary"][:2]] == ["connect", "__iter__"]
    assert not any("pytest" in line.file for line in run.summary.lines["epoch_boundary"][0].stack)


def test_loaders_are_known_by_class_and_line(recorded):
    with recorded() as run:
        splits = [DataLoader(Rows(2)) for _ in range(2)]
        for _ in range(3):
            for loader in (*splits, DataLoader(Subset(Rows(9), [0]))):
                train(loader)
    assert [(each.name, each.epoch_count) for each in run.summary.loaders] == [
        ("Rows", 3),
        ("Rows", 3),
        ("Subset(Rows)", 3),
    ]
    assert "DataLoader(Subset" in run.summary.loaders[2].created_at.source


def test_an_inner_loader_belongs_to_the_outer_wait(recorded):
    class Repacks(Stream):
        def __iter__(self):
            for batch in batches(4):
                yield from batch

    with recorded() as run:
        train(DataLoader(Repacks(0), batch_size=4))
    report = run.summary
    assert (report.steps, report.pulls, round(report.samples_per_s * report.loop_s)) == (2, 2, 8)
    assert {loader.name: loader.is_inner for loader in report.loaders} == {"Repacks": False, "Rows": True}


def test_an_iterator_made_before_recording_is_followed(recorded):
    iterator = iter(batches(4, num_workers=1))
    with recorded() as run:
        train(iterator)
    assert run.summary.pulls == 4
    assert any("left no record" in note for note in run.summary.notes)


def test_a_dataset_that_reads_whole_batches_still_does(recorded):
    class Whole(Rows):
        def __getitems__(self, indices):
            return [torch.zeros(4) for _ in indices]

    with recorded() as run:
        assert first_values(DataLoader(Whole(4), batch_size=2), 1) == [0, 0]
    assert (run.summary.loaders[0].samples, run.summary.loaders[0].slowest_samples) == (4, [])


def test_tokens_are_counted_without_their_padding(recorded):
    row = {"input_ids": torch.ones(10, dtype=torch.long), "attention_mask": torch.tensor([1] * 3 + [0] * 7)}
    with recorded() as run:
        list(DataLoader([row] * 8, batch_size=4))
    assert run.summary.tokens_per_s * run.summary.loop_s == pytest.approx(24)


def test_a_datasets_error_reaches_the_script(recorded):
    class Broken(Rows):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 1 else {}["missing"]

    with recorded() as run:
        iterator = iter(DataLoader(Broken(3), num_workers=1))
        next(iterator)
        with pytest.raises(KeyError, match="missing"):
            next(iterator)
        assert (len(iterator), int(next(iterator)[0, 0])) == (3, 2)
        del iterator
    (found,) = run.rank.loaders
    assert found.batches.slowest_index[found.delivered.batch].tolist() == [0, 2]
