"""Unmodified GPU jobs under `unstall run`: they train as they do without it, and their steps are seen."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.train import BATCHES, EPOCHS, STYLES
from support.cli import TIMEOUT_S, as_json, unstall

pytestmark = pytest.mark.gpu
SCRIPT = Path(__file__).with_name("train.py")
STEPS_BEFORE_THE_LOOP = 5  # to warm a graph up, and to capture it


@pytest.mark.parametrize("style", STYLES)
def test_a_job_is_unchanged_and_seen(tmp_path, style):
    if style in ("lightning", "transformers") and importlib.util.find_spec(style) is None:
        pytest.skip(f"{style} is not installed")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    words, environment = [sys.executable, SCRIPT, style], {**os.environ, **offline}
    with subprocess.Popen(words, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as bare:
        done = unstall("run", "--no-html", SCRIPT, style, cwd=tmp_path, env=offline)
        expected = bare.communicate(timeout=TIMEOUT_S)[0]
    assert (bare.returncode, done.returncode) == (0, 0), done.stderr
    assert done.stdout.split()[-2:] == expected.split()[-2:]
    report = as_json("report", cwd=tmp_path)
    assert not [note for note in report["notes"] if "hook failed" in note]
    assert report["device"] == "cuda"
    assert 0 <= report["steps"] - BATCHES * EPOCHS <= STEPS_BEFORE_THE_LOOP
    assert report["devices"][0]["transfers"]["count"] >= 2 * BATCHES * EPOCHS
