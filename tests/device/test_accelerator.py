"""Runs `tests/accelerator` in another process, since torch never gives up an accelerator that it has been shown."""

import os
import subprocess
import sys


def test_on_the_test_accelerator(pytestconfig):
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerator"]
    environment = {**os.environ, "TEST_DEVICE": "lag"}
    done = subprocess.run(words, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
