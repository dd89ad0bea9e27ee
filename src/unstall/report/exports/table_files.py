"""Where the two tables go."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from unstall.analysis.flat_tables import FlatTable, batch_tables, step_tables
from unstall.analysis.job import Job
from unstall.analysis.step_range import StepRange
from unstall.errors import UnstallError
from unstall.report.files import replacing


def write_tables(
    job: Job, out: Path, steps: StepRange, suffix: str, write: Callable[[Iterable[FlatTable], BinaryIO], None]
) -> list[Path]:
    """`NAME.csv` gets the steps, and `NAME.batches.csv` the batches. Any other path is a folder for both."""
    if out.suffix == suffix and not out.is_dir():
        paths = [out, out.with_suffix(f".batches{suffix}")]
    elif out.exists() and not out.is_dir():
        raise UnstallError(f"{out} is a file: name a folder, or a file that ends in {suffix}.")
    else:
        out.mkdir(exist_ok=True)
        paths = [out / f"steps{suffix}", out / f"batches{suffix}"]
    tables = [step_tables] + [batch_tables] * any(rank.loader_stats for rank in job.ranks)
    with contextlib.ExitStack() as both:  # neither is replaced until both are written
        for path, parts in zip(paths, tables, strict=False):
            file = both.enter_context(replacing(path))
            write(parts(job, steps), file)
            file.flush()
    return paths[: len(tables)]
