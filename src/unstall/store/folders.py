"""Where runs live, and how a job claims a folder."""

from __future__ import annotations

import itertools
import json
import os
import time
from pathlib import Path

from unstall.errors import UnstallError
from unstall.store import format as fmt

HOME = Path(".unstall")
CLAIM = "run.json"
# Written by the first rank to reach `--steps` or `--for`; it holds the step at which every rank stops.
STOP = "stop"
# Written when an in-process recording ends, for the workers that outlive it.
CLOSED = "closed"
TRACES = "traces"


def claim(out: Path | None) -> Path:
    """A folder for a new run. No existing run is ever reused."""
    try:
        return _claim_default() if out is None else _claim_named(out)
    except OSError as error:
        raise _unwritable(out or HOME, error) from None


def join(job: str) -> Path:
    """The folder that all processes of one job share."""
    try:
        _make_home()
        _try_claim(HOME / job)
    except OSError as error:
        raise _unwritable(HOME, error) from None
    return HOME / job


def _unwritable(folder: Path, error: OSError) -> UnstallError:
    return UnstallError(f"Cannot write a run to {folder} ({error.strerror}): choose a writable folder with --out.")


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


def _claim_named(folder: Path) -> Path:
    if not _try_claim(folder):
        raise UnstallError(f"{folder} already holds another job's run: choose a new folder with --out.")
    return folder


def _make_home() -> None:
    HOME.mkdir(exist_ok=True)
    if not (HOME / ".gitignore").exists():
        (HOME / ".gitignore").write_text("*\n")


def _claim_default() -> Path:
    _make_home()
    name = time.strftime("%Y-%m-%dT%H-%M-%S")
    candidates = itertools.chain([HOME / name], (HOME / f"{name}-{number}" for number in itertools.count(2)))
    return next(filter(_try_claim, candidates))


def _try_claim(folder: Path) -> bool:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(0, "it is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if is_run(folder):
        return False
    try:
        with open(folder / CLAIM, "x") as file:
            json.dump({"format": fmt.VERSION, "launcher": os.getpid()}, file)
    except FileExistsError:
        return False
    return True
