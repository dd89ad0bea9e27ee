"""What is done to keep recording cheap, and the report's account of its cost."""

import time

import pytest
import torch
from support.recordings import Trainer, report_of
from torch.utils.data import DataLoader, Dataset

import unstall
from unstall.capture import loader_calls, pace
from unstall.render.report import report_text
from unstall.store.tables import BATCHES, HOOK_TIMES

SLOW, TAGGED, SAMPLES = 100, 50, 251


class Rows(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if index == TAGGED:
            unstall.tag("rare")
        if index == SLOW:
            time.sleep(0.2)
        return torch.ones(2)


def test_quick_batches_that_were_not_taken_apart_are_all_accounted_for(recorded, monkeypatch):
    monkeypatch.setattr(pace, "QUICK_NS", 10**9)  # so that a loaded machine does the same
    monkeypatch.setattr(loader_calls, "SLOW_PULL_NS", 150_000_000)
    model = torch.nn.Linear(2, 2)
    with recorded() as run:
        for batch in DataLoader(Rows(), 2):
            model(batch).sum().backward()
    measured, (loader,) = run.trainer.log.rows(BATCHES).seq.tolist(), run.trainer.loaders
    assert TAGGED // 2 not in measured
    assert SLOW // 2 not in measured
    assert measured[-70:] == list(range(56, 126))  # all, after the slow one
    assert (loader.delivered.batch >= 0).all()
    assert run.summary.loaders[0].samples == SAMPLES
    assert loader.made.blocked[loader.made.seq == SLOW // 2] >= 0.19
    assert [tag.name for tag in run.summary.loaders[0].tags] == ["rare"]
    assert 0 < run.summary.own_cost.step_us < run.summary.loop_s * 1e6


def test_the_report_states_its_own_cost():
    trainer = Trainer()
    for took in (0.1, 0.2, 9):
        trainer.step(10)
        trainer.add(HOOK_TIMES, time=trainer.now, took=took)
    report = report_of(trainer)
    assert (report.own_cost.step_us, report.own_cost.loop_share) == pytest.approx((200, 0.02))
    assert "200 µs a step, 2.0% of the loop" in report_text(report, in_full=True)
