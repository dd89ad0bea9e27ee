"""Under each launcher rank 1 has a slow loader, and rank 0 waits for it."""

import os
import shutil
import sys

import pytest
from integrations.running import MOSAIC_PYTHON, free_port, is_at, launchers, record, run_unaided

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")


def assert_blames_rank_1(run, launcher):
    report = run.report
    assert ([each.rank for each in report.by_rank], launchers()) == ([0, 1], [launcher] * 2)
    assert report.updates == report.steps == report.pulls == run.own.updates == 12
    found = report.findings[0]
    assert (found.loader, found.ranks) == ("Reviews", [1])
    assert is_at(found.where, "parts.py", "the slow line")
    assert report.hosts[0].machine_cores == os.cpu_count()  # which only a monitor tells


def test_spawn():
    assert_blames_rank_1(record("with_spawn.py"), "multiprocessing")


def test_accelerate_launch():
    # With --cpu it would want MPI. This way it starts the ranks itself, as it does for GPUs.
    ranks = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *ranks]
    assert_blames_rank_1(record("as_a_rank.py", launcher=launcher), "accelerate")


def test_composer():
    launcher = [MOSAIC_PYTHON, "-m", "composer", "--nproc=2", f"--master_port={free_port()}"]
    assert_blames_rank_1(record("as_a_rank.py", launcher=launcher), "Composer")


@needs_mpi
def test_open_mpi():
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "-n", "2", sys.executable]
    assert_blames_rank_1(record("as_a_rank.py", launcher=launcher), "MPI")


def test_ray_train_through_its_runtime_environment():
    assert_blames_rank_1(run_unaided("with_ray_train.py"), "Ray")


@needs_java
def test_torch_distributor_through_its_executors_variables():
    assert_blames_rank_1(run_unaided("with_spark.py", python=MOSAIC_PYTHON), "TorchDistributor")
