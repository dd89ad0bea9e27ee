"""Where runs live, and how a job claims a folder."""

from __future__ import annotations

import itertools
import json
import os
import time
from pathlib import Path

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store.scheduler import Task, task_in

HOME = Path(".unstall")
CLAIM = "run.json"
# Written by the first rank to reach `--steps` or `--for`. For `--for`, it holds the step at which every rank stops.
STOP = "stop"
# Written when an in-process recording ends, for the workers that outlive it.
CLOSED = "closed"
# With a host's name after it: a rank there has stalled.
STALLED = "stalled-"
TRACES = "traces"
_TRIES_TO_READ_A_CLAIM = 10


class Unwritable(UnstallError):
    """A job can train all the same. `cause` is the message without its advice."""

    def __init__(self, folder: Path, error: OSError) -> None:
        self.cause = f"Cannot write a run to {folder} ({error.strerror})"
        super().__init__(f"{self.cause}: choose a writable folder with --out.")


def claim(out: Path | None) -> Path:
    """A folder for a new run. Only the launchers of one scheduler's job ever share one."""
    task = task_in(os.environ)
    try:
        return _claim_default(task) if out is None else _claim_named(out, task)
    except OSError as error:
        raise Unwritable(out or HOME, error) from None


def join(job: str) -> Path:
    """The folder that all processes of one job share."""
    try:
        _make_home()
        _try_claim(HOME / job, None)
    except OSError as error:
        raise Unwritable(HOME, error) from None
    return HOME / job


def latest() -> Path:
    claims = list(HOME.glob(f"*/{CLAIM}"))
    if not claims:
        raise UnstallError(f"There is no run under {HOME}/: name a run's folder, or record one with `unstall run`.")
    return max(claims, key=lambda path: (path.stat().st_mtime_ns, path)).parent


def is_run(folder: Path) -> bool:
    return (folder / CLAIM).exists() or any(folder.glob(f"*{fmt.SUFFIX}"))


def check_is_run(folder: Path) -> None:
    if not folder.is_dir():
        problem = "is a file, not a run's folder" if folder.exists() else "does not exist"
        raise UnstallError(f"{folder} {problem}: name a folder that `unstall run` wrote.")
    if not is_run(folder):
        raise UnstallError(f"{folder} is not a run (it has no {fmt.SUFFIX} file): name one that `unstall run` wrote.")


def _claim_named(folder: Path, task: Task | None) -> Path:
    if folder.is_file():
        raise UnstallError(f"Cannot write a run to {folder} (it is a file): name a folder with --out.")
    if not _try_claim(folder, task):
        raise UnstallError(f"{folder} already holds another job's run: choose a new folder with --out.")
    return folder


def _make_home() -> None:
    HOME.mkdir(exist_ok=True)
    if not (HOME / ".gitignore").exists():
        (HOME / ".gitignore").write_text("*\n")


def _claim_default(task: Task | None) -> Path:
    _make_home()
    task = task if task and task.has_peers else None
    name = f"job-{task.job}" if task else time.strftime("%Y-%m-%dT%H-%M-%S")
    candidates = itertools.chain([HOME / name], (HOME / f"{name}-{number}" for number in itertools.count(2)))
    return next(folder for folder in candidates if _try_claim(folder, task))


def _try_claim(folder: Path, task: Task | None) -> bool:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(0, "it is a file")
    folder.mkdir(parents=True, exist_ok=True)
    is_new = not is_run(folder) and _create(folder / CLAIM, {"format": fmt.VERSION, "job": task and task.job})
    if task is None:
        return is_new
    # A task that finds its own seat taken is a later command of the same job, and no peer.
    return (is_new or _job_of(folder) == task.job) and (task.seat is None or _create(folder / f"task-{task.seat}", {}))


def _create(path: Path, contents: object) -> bool:
    try:
        with open(path, "x") as file:
            json.dump(contents, file)
    except FileExistsError:
        return False
    return True


def _job_of(folder: Path) -> object:
    for _ in range(_TRIES_TO_READ_A_CLAIM):
        try:
            return dict(json.loads((folder / CLAIM).read_text())).get("job")
        except (OSError, ValueError, TypeError):
            time.sleep(0.1)  # a peer is writing it just now
    return None
