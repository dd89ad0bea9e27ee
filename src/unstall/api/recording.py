"""Recording with no launcher: from inside the training process, or in processes that a cluster starts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from unstall.api.launcherless import LAYERS_SWITCH, MEMORY_SWITCH, is_set, monitored_recording
from unstall.api.runs import Run
from unstall.capture.hooking.guard import say
from unstall.capture.hooks.process.monitor import MONITOR_VARIABLE
from unstall.capture.options import RUN_VARIABLE, Options
from unstall.errors import UnstallError
from unstall.settings import parse_settings
from unstall.store import folders
from unstall.store.cap import DEFAULT_CAP, MB

_handed_out: set[Path] = set()


@contextlib.contextmanager
def record(
    out: str | os.PathLike[str] | None = None,
    *,
    layers: bool = False,
    memory: bool = False,
    trace: bool = False,
    depth: int | None = None,
    leaves: Sequence[str | type] = (),
    probes: Mapping[str, str] | None = None,
    max_disk: int = DEFAULT_CAP // MB,
) -> Iterator[Run]:
    """Record the training inside the `with` block, into `out` or a new folder under `.unstall/`.

    The keywords are the options of `unstall run`: `leaves` is `--leaf`, `probes` is `--probe`, and `max_disk` is in MB.
    """
    leaves = [leaves] if isinstance(leaves, str | type) else leaves
    options = Options(
        "",
        layers=layers or is_set(LAYERS_SWITCH),
        memory=memory or is_set(MEMORY_SWITCH),
        trace=trace,
        depth=depth,
        leaves=[leaf if isinstance(leaf, str) else leaf.__name__ for leaf in leaves],
        probes=dict(probes or {}),
        max_disk=_in_bytes(max_disk),
    )
    recorded: contextlib.AbstractContextManager[None]
    try:
        folder = folders.claim(None if out is None else Path(out)).absolute()
        recorded = monitored_recording(dataclasses.replace(options, folder=str(folder)))
    except folders.Unwritable as error:
        say(f"{error.cause}, so nothing is recorded. Training goes on.")
        folder, recorded = Path(out or folders.HOME / "unrecorded").absolute(), contextlib.nullcontext()
    with recorded:
        yield Run(folder)


def environment(
    out: str | os.PathLike[str],
    *,
    settings: Sequence[str] = (),
    layers: bool = False,
    memory: bool = False,
    max_disk: int = DEFAULT_CAP // MB,
) -> dict[str, str]:
    """The variables that make a Python record into `out`, for Ray's runtime environment or Spark's executors.

    Each host needs unstall at the same path as this one, and makes the folder if it has none.
    `settings` is `--set`, and `max_disk` is in MB.
    """
    folder = Path(out).absolute()
    parsed = parse_settings([settings] if isinstance(settings, str) else settings)
    options = Options(
        str(folder), settings=list(map(str, parsed)), layers=layers, memory=memory, max_disk=_in_bytes(max_disk)
    )
    if folder not in _handed_out and str(folder) != os.environ.get(RUN_VARIABLE):
        if folder.is_file() or folders.is_run(folder):
            raise UnstallError(f"{folder} is a file or already holds another job's run: choose a new folder.")
        with contextlib.suppress(UnstallError):  # it may be a path that only the other hosts can write
            folders.claim(folder)
    _handed_out.add(folder)
    return {**options.variables(os.environ), MONITOR_VARIABLE: "1"}


def _in_bytes(max_disk: object) -> int:
    if not isinstance(max_disk, int):
        raise UnstallError(f"max_disk takes a whole number of MB, not {max_disk!r}.")
    return max_disk * MB
