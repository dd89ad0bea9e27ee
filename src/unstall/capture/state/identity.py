"""Who this process is, and what started it."""

from __future__ import annotations

import os
import platform
import sys
import time
from collections.abc import Mapping

from unstall.store import notes
from unstall.timeline import facts

# Recordings get shared, so no variable but these is ever written.
RECORDED_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("OMP_PROC_BIND", "OMP_WAIT_POLICY", "KMP_AFFINITY", "TOKENIZERS_PARALLELISM", "MALLOC_ARENA_MAX"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "SLURM_CPUS_PER_TASK"),
    *("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE", "TORCH_NCCL_BLOCKING_WAIT"),
)
# The rank and the number of ranks. Under srun with torchrun, Slurm's describe the agent, so the order matters.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # not SLURM_NTASKS, which a batch script has without srun
)
# A variable that each launcher sets; those that start another launcher come before it.
_LAUNCHERS = (
    ("ACCELERATE_MIXED_PRECISION", "accelerate"),
    ("SPARK_AUTH_SOCKET_TIMEOUT", "TorchDistributor"),
    ("RAY_JOB_ID", "Ray"),
    ("TORCHELASTIC_RUN_ID", "torchrun"),
    ("OMPI_COMM_WORLD_RANK", "MPI"),
    ("PMI_RANK", "MPI"),
    ("SLURM_STEP_NUM_TASKS", "srun"),
)
# It sets no variable of its own, and the script that it starts need not import it.
_SET_BY_COMPOSER = ("LOCAL_WORLD_SIZE", "PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
_MAX_VALUE_LENGTH = 200


def this_process() -> notes.Process:
    torch = getattr(sys.modules.get("torch"), "__version__", None)
    version = platform.python_version()
    return notes.Process(platform.node(), os.getpid(), os.getppid(), time.time(), version, torch and str(torch))


def this_rank() -> facts.Placement | None:
    """Asked once training runs, since some launchers assign ranks long after the process starts."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return facts.Placement(
            distributed.get_rank(), distributed.get_world_size(), _attempt(os.environ), in_group=True
        )
    return rank_in(os.environ)


def rank_in(environment: Mapping[str, str]) -> facts.Placement | None:
    def number(name: str) -> int | None:
        return int(environment[name]) if environment.get(name, "").isdecimal() else None

    pairs = [(number(rank), number(size)) for rank, size in _RANK_VARIABLES]
    if number("NODE_RANK") == 0:  # Lightning sets no RANK, and on its first node the local rank is the rank
        pairs.insert(1, (number("LOCAL_RANK"), number("WORLD_SIZE")))
    for rank, size in pairs:
        if rank is not None and size is not None and rank < size:
            return facts.Placement(rank, size, _attempt(environment))
    return None


def _attempt(environment: Mapping[str, str]) -> int:
    restarts, requeues = (environment.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return (int(requeues) if requeues.isdecimal() else 0) * 1000 + (int(restarts) if restarts.isdecimal() else 0)


def this_environment() -> facts.Environment:
    torch = sys.modules.get("torch")
    variables = {name: os.environ[name][:_MAX_VALUE_LENGTH] for name in RECORDED_VARIABLES if name in os.environ}
    return facts.Environment(launcher_in(os.environ), variables, torch.get_num_threads() if torch else None)


def launcher_in(environment: Mapping[str, str]) -> str | None:
    for variable, launcher in _LAUNCHERS:
        if variable in environment:
            return launcher
    if "NODE_RANK" in environment and "LOCAL_RANK" in environment:
        if "RANK" not in environment:
            return "Lightning"
        if "composer" in sys.modules or all(name in environment for name in _SET_BY_COMPOSER):
            return "Composer"
    return "multiprocessing" if "--multiprocessing-fork" in sys.orig_argv else None
