"""Where a fetch's work is done: in other programs, on other threads, or inside a library."""

import re
import runpy

import pytest
import torch
from support.jobs import READ_LINE, Loading, add_monitor
from support.models import Model, train
from support.recordings import report_of
from torch.utils.data import DataLoader

import unstall
from unstall.store import tables
from unstall.timeline import facts


@pytest.mark.parametrize(
    ("workers", "program_ms", "cause"), [(2, 58, "sample_cpu"), (8, 15, "sample_cpu"), (2, 2, "sample_io")]
)
def test_a_program_that_computes_is_not_slow_storage(workers, program_ms, cause):
    loading = Loading([60] * 100, step_ms=2, workers=workers, cores=2, beside={tables.PROGRAMS: {"cpu": program_ms}})
    rank = loading.build()
    add_monitor(rank, cores=2)
    (found,) = report_of(rank).findings
    assert (found.cause, found.where.line) == (cause, READ_LINE)
    assert ("num_workers" in found.fix) == (cause == "sample_io")


@pytest.mark.parametrize(("blocker", "on_cpu"), [("sleep", "(0% on CPU)"), ("lock", "(100% on CPU)")])
def test_busy_threads_work_for_a_fetch_only_if_it_waits_for_them(blocker, on_cpu):
    rank = Loading([30] * 50, workers=0, batch={"helper_cpu": 30}).build()
    rank.writer.note(facts.Blocker(blocker))
    for time in range(1000, int(rank.now), 15):
        rank.add(tables.BLOCKED_ON, time=time)
    assert on_cpu in report_of(rank).findings[0].evidence[0]


LIBRARY = """
import time


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Crop:
    def forward(self, seconds):
        spin(3 * seconds)


class Blur:
    def forward(self, seconds):
        spin(seconds)


class Compose:
    def __call__(self, seconds):
        Crop().forward(seconds)
        Blur().forward(seconds)


class Folder:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        Compose()(0.004)
        return torch.ones(4)
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_datasets_transforms_are_named_with_shares_that_add_up(tmp_path, workers):
    (file := tmp_path / "site-packages" / "vision" / "transforms.py").parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    dataset = runpy.run_path(str(file), {"torch": torch})["Folder"]()
    with unstall.record(tmp_path / "run") as run:
        train(DataLoader(dataset, num_workers=workers), Model(0.008 * (not workers)))
    found = next(each for each in run.report(threshold=0.05).findings if each.cause in ("sample_cpu", "no_workers"))
    (parts,) = (each for each in found.evidence if each.startswith("That time goes to Crop (vision)"))
    assert "Blur (vision)" in parts
    assert sum(map(int, re.findall(r"(\d+)%", parts))) == 100
    assert "this line" not in " ".join([*found.evidence, found.fix])
