"""Runs the command line as a user does."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
import time

import pytest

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


def in_process(*words, cwd):
    """Like `unstall`, without the cost of a new Python. It is for commands that only read a run."""
    from unstall.cli.main import main

    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["unstall", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
    printed = (stream.buffer.getvalue().decode() for stream in (out, errors))
    return subprocess.CompletedProcess(words, ending.value.code or 0, *printed)


def as_json(*words, cwd):
    done = in_process(*words, "--json", cwd=cwd)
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
