"""Launchers that are known only by their variables, and launchers that share a job."""

import pytest

from unstall.capture.state import identity
from unstall.errors import UnstallError
from unstall.store import folders, notes

SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "rank", "launcher"),
    [
        (SRUN, (3, 4), "srun"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None, None),
        ({**SRUN, "RANK": "25", "WORLD_SIZE": "32", "TORCHELASTIC_RUN_ID": "x"}, (25, 32), "torchrun"),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2), "MPI"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2), "MPI"),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}, (1, 2), "Lightning"),
        ({"RANK": "0", "WORLD_SIZE": "2", "SPARK_AUTH_SOCKET_TIMEOUT": "15"}, (0, 2), "TorchDistributor"),
        ({"RANK": "-1", "WORLD_SIZE": "²"}, None, None),
    ],
)
def test_rank_and_launcher(variables, rank, launcher):
    found = identity.rank_in(variables)
    assert (found and (found.rank, found.world_size), identity.launcher_in(variables)) == (rank, launcher)


def test_only_listed_variables_are_recorded(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    encoded = notes.encode(identity.this_environment())
    assert b'"OMP_NUM_THREADS":"3"' in encoded
    assert b"hunter2" not in encoded


@pytest.fixture
def as_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(job, task, out=None, restarts=0):
        for name, value in {"JOB_ID": job, "PROCID": task, "NTASKS": 2, "RESTART_COUNT": restarts}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return folders.claim(out)

    return start


def test_the_tasks_of_one_step_share_a_run_and_the_next_step_gets_its_own(as_task):
    first, second = ([as_task(7, task) for task in range(2)] for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]
    assert as_task(7, 0, restarts=1) == first[0]


def test_a_named_folder_takes_its_own_job_and_no_other(as_task, tmp_path):
    out = tmp_path / "run"
    assert as_task(7, 0, out) == as_task(7, 1, out) == as_task(7, 0, out, restarts=1) == out
    for job, task in ((8, 1), (7, 1)):
        with pytest.raises(UnstallError, match="another job's run"):
            as_task(job, task, out)
