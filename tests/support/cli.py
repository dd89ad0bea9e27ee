"""Runs the command line as a user does."""

import json
import os
import subprocess
import sys
import textwrap
import time

UNSTALL = [sys.executable, "-m", "unstall"]
TIMEOUT_S = 240


def unstall(*words, cwd, env=None, **options):
    return subprocess.run(
        [*UNSTALL, *map(str, words)],
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        **options,
    )


def as_json(*words, cwd):
    done = unstall(*words, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_script(folder, source, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def line_of(path, marker):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if marker in line)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_one_sentence(done, *parts):
    assert done.returncode == 2, done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert all(part in done.stderr for part in parts), done.stderr
