"""Runs the scripts beside it as a user does, in the test's own folder."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from support.cli import TIMEOUT_S, as_json, line_of, unstall

from unstall.analysis.job import analyse
from unstall.sources.recorded.run import open_run

SCRIPTS = Path(__file__).with_name("scripts")
SOURCE = Path(__file__).parents[2] / "src"
# MosaicML Streaming and Composer need other releases of transformers and numpy than the rest.
MOSAIC_PYTHON = os.environ.get("UNSTALL_MOSAIC_PYTHON", sys.executable)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(python=sys.executable):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [python, "-m", "torch.distributed.run", "--nproc-per-node=2", *place]


def record(script, *words, launcher=(sys.executable,), settings=(), env=None):
    options = [word for setting in settings for word in ("--set", setting)]
    command = [*launcher, SCRIPTS / script, *words]
    return outcome(unstall("run", "--out", "run", *options, "--", *command, cwd=".", env=env))


def run_unaided(script, *words, python=sys.executable):
    """For a script that asks for its own recording."""
    command = [python, SCRIPTS / script, *words]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(SCRIPTS), str(SOURCE)])}
    return outcome(subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S))


def outcome(done):
    """The report, what the framework itself counted, and what was said."""
    assert done.returncode == 0, done.stderr[-4000:]
    report = report_of("run")
    own = json.loads(Path("own.json").read_text())
    return SimpleNamespace(report=report, own=SimpleNamespace(**own), said=done.stderr)


def report_of(folder):
    report = json.loads(
        json.dumps(as_json("report", folder, cwd=".")), object_hook=lambda keys: SimpleNamespace(**keys)
    )
    assert report.complete
    assert not [note for note in report.notes if "hook failed" in note]
    return report


def launchers():
    """Of each rank."""
    return [rank.process.environment.launcher for rank in analyse(open_run(Path("run"))).ranks]


def loaders_of(report, rank=0):
    return {each.name: (each.batches, each.samples) for each in report.loaders if each.rank == rank}


def finding(report, cause):
    found = [each for each in report.findings + report.minor if each.cause == cause]
    assert found, [(each.cause, each.lost_s) for each in report.findings + report.minor]
    return found[0]


def is_at(line, script, marker):
    return (Path(line.file).name, line.line) == (script, line_of(SCRIPTS / script, marker))
