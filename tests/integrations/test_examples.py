"""The commands of docs/getting-started.md: the first shows the fault that the page names, and the second mends it."""

import os
import re
import shlex
from pathlib import Path

import pytest
from integrations.running import finding, report_of
from support.cli import unstall

ROOT = Path(__file__).parents[2]
MODELS = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))


@pytest.mark.parametrize(
    ("script", "cause"),
    [("text_trainer.py", "checkpoint"), ("images_lightning.py", "sample_cpu"), ("speech_buckets.py", "no_workers")],
)
def test_an_example_shows_its_fault_and_the_fix(script, cause):
    Path("examples").symlink_to(ROOT / "examples")
    commands = re.findall(
        rf"^unstall (run .*{script}.*)", (ROOT / "docs" / "getting-started.md").read_text(), re.MULTILINE
    )
    reports = []
    for words in map(shlex.split, commands):
        done = unstall(*words, cwd=".", env={"HF_HUB_OFFLINE": "0", "HF_HOME": MODELS})  # the text one needs its model
        assert done.returncode == 0, done.stderr[-4000:]
        reports.append(report_of(words[words.index("--out") + 1]))
    before, after = reports
    left = sum(each.lost_s for each in after.findings + after.minor if each.cause == cause)
    assert left < finding(before, cause).lost_s / 2
