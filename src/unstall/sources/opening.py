"""Chooses the source for the paths that a user names."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from unstall.errors import UnstallError
from unstall.sources.recorded.run import open_run
from unstall.sources.traces.files import traces_in
from unstall.store import folders
from unstall.timeline.model import Source


def is_trace(path: Path) -> bool:
    """Or a folder of traces."""
    return not folders.is_run(path) and bool(traces_in(path)) if path.is_dir() else path.exists()


def check_paths(*paths: Path) -> None:
    runs = [path for path in paths if not is_trace(path)]
    for folder in runs:
        if folder.is_dir() and not folders.is_run(folder):
            raise UnstallError(
                f"{folder} is not a run, and holds no trace: name a folder that `unstall run` wrote, "
                "or one with .json or .json.gz files from torch.profiler."
            )
        if not folder.exists():
            raise UnstallError(f"{folder} does not exist: name a folder that `unstall run` wrote, or a trace.")
    if 0 < len(runs) < len(paths):
        raise UnstallError(f"{runs[0]} is a recorded run, which cannot be read with traces: name only one kind.")


def open_source(*paths: Path) -> Source:
    check_paths(*paths)
    if is_trace(paths[0]):
        return _open_traces(*paths)
    own = [each.absolute() for path in paths if (each := path / folders.TRACES / "cycle1").is_dir()]
    return dataclasses.replace(open_run(*paths), traces=functools.partial(_open_traces, *own) if own else None)


def _open_traces(*paths: Path) -> Source:
    from unstall.sources.traces.source import open_traces  # reading a run need not wait for its imports

    return open_traces(*paths)
