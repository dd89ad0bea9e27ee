import os
import signal
import subprocess

import pytest
from support.cli import UNSTALL, as_json, line_of, wait_until, write_script

from unstall.capture.sampling.hangs import HangDetector
from unstall.capture.state.stacks import StackTable
from unstall.capture.state.track import Track
from unstall.store import notes
from unstall.store.writer import Writer
from unstall.timeline.codes import Activity

UNEVEN = """
    import multiprocessing, os, torch, torch.distributed as dist
    from torch.utils.data import DataLoader

    def train(rank):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        aside = dist.new_group()
        for batch in DataLoader(torch.rand(20 - 3 * rank, 1)):
            model(batch).backward()  # stuck
        dist.barrier(aside)

    ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank,)) for rank in range(2)]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
"""
IN_A_WORKER = """
    import os, signal, threading, torch
    from torch.utils.data import DataLoader

    lock = threading.Lock()

    class Rows:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            if index == 20:
                {}  # stuck
            return torch.ones(1)

    model = torch.nn.Linear(1, 1)
    with lock:
        batches = iter(DataLoader(Rows(), num_workers=2))
    for batch in batches:
        model(batch).backward()
"""


@pytest.mark.parametrize(
    ("source", "cause", "has_line"),
    [
        (UNEVEN, "rank 1 ran out after 17 batches", True),
        (IN_A_WORKER.format("lock.acquire()"), "held when it was forked", True),
        (
            IN_A_WORKER.format("__import__('time').sleep(0.6), os.kill(os.getpid(), signal.SIGSTOP)"),
            "dead, stopped",
            False,
        ),
    ],
    ids=["uneven batches", "lock since fork", "stopped worker"],
)
def test_a_hang_is_explained_once_while_it_lasts_and_after_a_kill(tmp_path, source, cause, has_line):
    script, errors = write_script(tmp_path, source), tmp_path / "errors"
    with errors.open("w") as file:
        command, env = [*UNSTALL, "run", "--hang-after", "3s", script], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.Popen(command, cwd=tmp_path, env=env, stderr=file, start_new_session=True)
    try:
        wait_until(lambda: "goes on" in errors.read_text() or job.poll() is not None)
        assert job.poll() is None
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    text = " ".join(errors.read_text().split())
    assert (text.count("No step has finished"), cause in text) == (1, True), text
    assert not has_line or f"train.py:{line_of(script, '# stuck')}" in text
    report = as_json("report", cwd=tmp_path)
    assert cause in report["hang"]["likely_cause"]
    assert "hang" in [hazard["cause"] for hazard in report["hazards"]]


class Job:
    def __init__(self):
        writer = Writer("", notes.Process("host", 1, 0, 0), 0)
        self.now, self.track = 0.0, Track(writer, is_worker=False)
        self.track.activity = Activity.NEXT
        self.watch = HangDetector(StackTable(writer), None, lambda: int(self.now * 1e9))

    def steps(self, count, seconds):
        """Whether any of them was taken for a hang."""
        hangs = []
        for _ in range(count):
            for _ in range(round(seconds * 2)):
                self.now += 0.5
                hangs.append(getattr(self.watch.check(self.track), "is_stalled", False))
            self.track.steps.count += 1
        return any(hangs)


def test_a_hang_is_much_longer_than_what_the_job_is_used_to():
    quick, slow = Job(), Job()
    assert (quick.steps(30, 0.5), quick.steps(1, 12), quick.steps(1, 22), quick.steps(1, 60)) == (
        False,
        False,
        False,
        True,
    )
    assert (slow.steps(30, 25), slow.steps(1, 200), slow.steps(1, 900)) == (False, False, True)


def test_compiling_is_no_hang():
    job = Job()
    job.steps(30, 0.5)
    job.track.activity = Activity.COMPILE
    assert not job.steps(1, 600)


def test_a_save_may_take_minutes():
    job = Job()
    job.steps(30, 0.5)
    job.track.activity = Activity.CHECKPOINT
    assert (job.steps(1, 300), job.steps(1, 30_000)) == (False, True)


def test_skipping_batches_is_no_hang():
    job = Job()
    job.steps(30, 0.5)
    for _ in range(600):
        job.now += 0.5
        job.track.steps.batches += 1
        assert job.watch.check(job.track) is None
