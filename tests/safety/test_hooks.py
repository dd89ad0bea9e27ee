"""Whatever works with a function works with it hooked. The hooks are listed as they go in, so a new one is covered."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cli import TIMEOUT_S
from support.models import batches, train
from torch import save as held_from_before

import unstall

SURVEY = Path(__file__).parents[1] / "support" / "hook_survey.py"


def survey(folder, *words):
    done = subprocess.run(
        [sys.executable, shutil.copy(SURVEY, folder), *words],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_hook_passes_for_its_function(tmp_path):
    pytest.importorskip("ray")  # for its copy of cloudpickle
    recorded = survey(tmp_path, "recorded", tmp_path)
    bare = survey(tmp_path, "bare", *recorded["hooks"])
    assert {"torch:save", "os:execv", "torch:Tensor.to", "__main__:OwnOptimizer.step"} <= set(recorded["hooks"])
    assert bare["outcomes"]["saves"]["script"] == [2, 2]
    differences = {
        (subject, use): (outcome, recorded["failures"].get(subject, {}).get(use) or recorded["outcomes"][subject][use])
        for subject, outcomes in bare["outcomes"].items()
        for use, outcome in outcomes.items()
        if recorded["outcomes"].get(subject, {}).get(use, "failed") != outcome
    }
    assert differences == {}
    assert recorded["off"] == []


def test_a_function_held_from_before_the_recording_is_seen_and_pickles_throughout(tmp_path):
    before = pickle.dumps(held_from_before), held_from_before.__code__, dict(vars(held_from_before))
    with unstall.record(tmp_path / "run") as run:
        train(batches(2))
        held_from_before({}, tmp_path / "model.pt")
        train(batches(2))
        held_from_within = torch.save
        assert pickle.dumps(held_from_before) == before[0]
    assert (pickle.dumps(held_from_within), torch.save.__code__, vars(torch.save)) == before
    assert run.report().ledger["checkpoint"] > 0
