"""The cap on disk, for jobs with no launcher. It counts all of a host's files, so the monitor must be told of it."""

import os
import subprocess
import sys

import pytest
from support.cli import TIMEOUT_S, wait_until
from support.models import batches, train

import unstall
from unstall.store import folders

CAP_MB = 10


def fill(folder):
    """As another process of this host would."""
    wait_until(lambda: list(folder.glob("*.rec")))
    host = next(folder.glob("*.rec")).name.partition("-")[0]
    (folder / f"{host}-other").write_bytes(bytes(CAP_MB * 800_000))


def test_record_takes_a_cap(tmp_path):
    with unstall.record(tmp_path / "run", max_disk=CAP_MB) as run:
        train(batches(3))
        fill(run.path)
        wait_until(lambda: folders.is_thinned(str(run.path)))
        train(batches(3))
    assert run.report().steps == 6


def test_environment_takes_a_cap(tmp_path):
    folder, code = tmp_path / "run", "import sys, torch; torch.nn.Linear(1, 1)(torch.ones(1)); sys.stdin.read()"
    variables = unstall.environment(folder, max_disk=CAP_MB)
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, **variables}, stdin=subprocess.PIPE) as job:
        fill(folder)
        wait_until(lambda: folders.is_thinned(str(folder)))
        job.communicate(timeout=TIMEOUT_S)
    assert job.returncode == 0


@pytest.mark.parametrize(("cap", "message"), [(1, "from 10 MB"), ("1GB", "whole number of MB")])
def test_a_bad_cap_is_refused_before_a_folder_is_made(tmp_path, cap, message):
    with pytest.raises(unstall.UnstallError, match=message), unstall.record(tmp_path / "run", max_disk=cap):
        pass
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.environment(tmp_path / "run", max_disk=cap)
    assert not (tmp_path / "run").exists()
