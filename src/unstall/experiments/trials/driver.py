"""One `unstall try`, from the changes to the edits."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from unstall.analysis.job import Job
from unstall.diagnosis.diagnose import diagnose
from unstall.experiments.trials.change import Change
from unstall.experiments.trials.edits import Editor
from unstall.experiments.trials.results import Attempt
from unstall.experiments.trials.runs import Runner
from unstall.experiments.trials.search import Search
from unstall.experiments.trials.suggestions import suggestions
from unstall.masking import mask_command
from unstall.results.findings import Finding


def attempt(runner: Runner, changes: Sequence[Change], earlier: Job | None) -> tuple[Attempt, Path, bytes]:
    """With no changes, it finds them. Also gives the patch, after the folder to apply that in."""
    recorded = (earlier, diagnose(earlier)) if earlier else None
    suggested = suggestions(*recorded) if recorded else None
    search = Search(runner, changes or suggested or ())
    if changes:
        search.try_each(changes)
    else:
        search.find(suggested)
    kept, together, run = search.kept.change, search.together, search.kept.first
    assert run is not None and run.job is not None and run.diagnosis is not None
    job, diagnosis = recorded if recorded and not kept else (run.job, run.diagnosis)
    # What is paid once weighs far more in a short run than it will in the job.
    left = [Finding.of(each) for each in diagnosis.findings if not each.is_paid_once]
    figures = [each or 1.0 for each in (together.speedup, together.low, together.high)] if together else [1.0] * 3
    editor = Editor(kept, run.job)
    command = mask_command(runner.command)
    speedup, low, high = figures
    found = Attempt(
        command, speedup, low, high, kept.words, search.trials, editor.edits, None, left, job.loop_s, search.notes
    )
    return found, *editor.patch()
