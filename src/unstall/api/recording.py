"""Recording from inside the training process."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from unstall.api.launcherless import LAYERS_SWITCH, MEMORY_SWITCH, is_set, monitored_recording
from unstall.api.runs import Run
from unstall.capture.options import Options
from unstall.store import folders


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
) -> Iterator[Run]:
    """Record the training inside the `with` block, into `out` or a new folder under `.unstall/`.

    The keywords are the options of `unstall run`: `leaves` is `--leaf`, and `probes` is `--probe`.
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
    )
    folder = folders.claim(None if out is None else Path(out)).absolute()
    with monitored_recording(dataclasses.replace(options, folder=str(folder))):
        yield Run(folder)
