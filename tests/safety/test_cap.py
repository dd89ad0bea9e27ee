"""The cap on disk, in real jobs. Their files are padded, since filling even the smallest cap takes many steps."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
import torch
from support.cli import TIMEOUT_S, wait_until
from support.forked import Forked
from support.models import batches, train

import unstall
from unstall.store import tables
from unstall.store.cap import MB

CAP_MB = 10


def fill(folder, pid):
    """As another process of this host would. The monitor then tells them all to begin a new segment."""
    wait_until(lambda: list(folder.glob(f"*-{pid}-*.rec")))  # on a full host, a process opens no file
    host = next(folder.glob("*.rec")).name.partition("-")[0]
    (folder / f"{host}-other").write_bytes(bytes(CAP_MB * MB))
    wait_until((folder / f"{host}-segment").exists)
    (folder / f"{host}-other").unlink()


def test_record_takes_a_cap(tmp_path):
    with unstall.record(tmp_path / "run", max_disk=CAP_MB) as run:
        train(batches(3))
        fill(run.path, os.getpid())
        train(batches(3))
    assert run.report().steps == 6


def test_environment_takes_a_cap(tmp_path):
    folder, code = tmp_path / "run", "import sys, torch; torch.nn.Linear(1, 1)(torch.ones(1)); sys.stdin.read()"
    variables = unstall.environment(folder, max_disk=CAP_MB)
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, **variables}, stdin=subprocess.PIPE) as job:
        fill(folder, job.pid)
        job.communicate(timeout=TIMEOUT_S)
    assert job.returncode == 0


def size_of(folder):
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.iterdir())
    return 0


class Counted(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        unstall.count("rows")
        return torch.ones(2)


def test_with_no_monitor_the_cap_holds_and_every_step_is_counted(tmp_path):
    def job(recorder):
        model, steps, largest, writer = torch.nn.Linear(2, 2), 0, 0, recorder.session.writer
        while not (list(tmp_path.glob("*-summary.*.rec")) and not os.path.exists(writer.path)):
            for batch in torch.utils.data.DataLoader(Counted(), num_workers=1):
                model(batch).sum().backward()
            if size_of(tmp_path) < 0.82 * CAP_MB * MB:  # from here on, replaced files are deleted at once
                writer.stream(0).add_flat(tables.STOLEN, [0, 0] * 25_000)
            time.sleep(0.2)
            steps, largest = steps + 20, max(largest, size_of(tmp_path))
        return steps, largest

    code, (steps, largest) = Forked(tmp_path, job, max_disk=CAP_MB * MB).finish()
    report = unstall.load(tmp_path).report()
    assert (code, report.steps, report.pulls, report.counts, report.complete) == (
        0,
        steps,
        steps,
        {"rows": steps},
        True,
    )
    assert report.detailed_s < report.loop_s == pytest.approx(sum(report.ledger.values()))
    assert largest < CAP_MB * MB


@pytest.mark.parametrize(("cap", "message"), [(1, "from 10 MB"), ("1GB", "whole number of MB")])
def test_a_bad_cap_is_refused_before_a_folder_is_made(tmp_path, cap, message):
    with pytest.raises(unstall.UnstallError, match=message), unstall.record(tmp_path / "run", max_disk=cap):
        pass
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.environment(tmp_path / "run", max_disk=cap)
    assert not (tmp_path / "run").exists()
