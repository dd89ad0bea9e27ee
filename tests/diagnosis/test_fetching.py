"""Where a fetch's work is done: in other programs, on other threads, or inside a library."""

import itertools
import runpy

import pytest
from support.jobs import READ_LINE, Loading, add_monitor
from support.models import Rows, train
from support.recordings import Rank, report_of
from torch.utils.data import DataLoader

import unstall
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Stage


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


FETCH = ("torch/utils/data/_utils/fetch.py", "fetch", "")
FOLDER, COMPOSE = ("vision/folder.py", "__getitem__", ""), ("vision/transforms.py", "__call__", "Compose")
CROP = ("vision/transforms.py", "forward", "Crop")
# The percent of a fetch in each stack, outermost first.
STACKS = [
    (50, [FETCH, FOLDER, COMPOSE, CROP, ("PIL/Image.py", "resize", "")]),
    (30, [FETCH, FOLDER, COMPOSE, CROP, ("PIL/ImageFile.py", "load", "")]),
    (12, [FETCH, FOLDER, ("vision/folder.py", "default_loader", "")]),
    (8, [FETCH, FOLDER]),
]


def test_a_stock_datasets_transforms_are_named_with_shares_that_add_up():
    rank, ids = Rank(), itertools.count(100)
    stacks = {}
    for percent, lines in STACKS:
        frames = [notes.Frame(next(ids), "train.py", 5, "main", True, "for images in loader:")]
        frames += [notes.Frame(next(ids), f"/site-packages/{file}", 1, name, False, "", of) for file, name, of in lines]
        stacks[percent] = notes.Stack(next(ids), [frame.id for frame in reversed(frames)])
        for note in (*frames, stacks[percent]):
            rank.writer.note(note)
    rank.loader()
    epoch = rank.iterate()
    for seq in range(20):
        key = {"in_process": True, "generation": epoch, "seq": seq}
        rank.add(tables.BATCHES, **key, start=rank.now, end=rank.now + 100, cpu=100, samples=1)
        for percent, stack in stacks.items():
            rank.add(tables.SAMPLES, time=rank.now + percent, weight=percent, stack=stack.id, stage=Stage.FETCH)
        rank.next_batch(epoch, 100, cpu=100)
        rank.step(5)
    found = report_of(rank).findings[0]
    shares = "Crop (vision) 50%, image decoding (PIL) 30%, default_loader (vision) 12%, and the rest 8%"
    assert f"That time goes to {shares}." in found.evidence
    assert found.fix.startswith("Make Crop (vision) cheaper")
    assert (found.speedup, found.is_upper_bound) == (pytest.approx(105 / 55, rel=0.02), True)


LIBRARY = """
class Compose:
    def __call__(self, sample):
        return Crop().forward(sample)


class Crop:
    def forward(self, sample):
        return sample.read()
"""


def test_the_class_of_a_librarys_transform_is_recorded(tmp_path):
    (file := tmp_path / "site-packages" / "transforms.py").parent.mkdir()
    file.write_text(LIBRARY)
    transform = runpy.run_path(str(file))["Compose"]()

    class Files(Rows):
        def read(self):
            return super().__getitem__(0)

        def __getitem__(self, index):
            return transform(self)

    with unstall.record(tmp_path / "run") as run:
        train(DataLoader(Files(10, seconds=0.05)))
    assert [line.owner for line in run.report().findings[0].stack if line.owner][:2] == ["Crop", "Compose"]
