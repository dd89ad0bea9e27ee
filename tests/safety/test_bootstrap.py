"""Whatever goes wrong as a Python starts, the job runs, and so does its own sitecustomize."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import TIMEOUT_S, write_script

import unstall
from unstall.capture.options import OPTIONS_VARIABLE, RUN_VARIABLE

JOB = """
import importlib.util, sys
spec = importlib.util.find_spec("torch")
spec.loader.exec_module(importlib.util.module_from_spec(spec))
import torch
print(customised, torch.is_empty)
"""


@pytest.fixture
def package(tmp_path):
    """A copy to damage."""
    return shutil.copytree(Path(unstall.__file__).parent, tmp_path / "installed" / "unstall")


def run_job(package, options="{}", site="import builtins; builtins.customised = True", job=JOB):
    folder = package.parents[1]
    write_script(folder, "is_empty = True", "torch.py")
    write_script(folder, site, "sitecustomize.py")
    path = os.pathsep.join([str(package / "capture" / "boot"), str(folder)])
    env = {**os.environ, "PYTHONPATH": path, RUN_VARIABLE: str(folder), OPTIONS_VARIABLE: options}
    return subprocess.run([sys.executable, "-c", job], env=env, capture_output=True, text=True, timeout=TIMEOUT_S)


@pytest.mark.parametrize("file", ["__init__.py", "capture/hooking/guard.py", "capture/hooks/data/fetch.py"])
def test_a_damaged_installation(package, file):
    (package / file).write_text("def (")
    done = run_job(package)
    assert (done.returncode, done.stdout) == (0, "True True\n")
    assert done.stderr.count("\n") == done.stderr.count("this process is not recorded") == 1


@pytest.mark.parametrize("options", ["{", '{"of_a_later_release": 1}', '{"steps": -1}'])
@pytest.mark.parametrize("first", ["", "import unstall"])
def test_options_that_cannot_be_read(package, options, first):
    done = run_job(package, options, job=first + JOB)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


def test_a_torch_that_has_nothing_that_we_hook(package):
    done = run_job(package)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


def test_an_error_in_the_jobs_own_sitecustomize_is_reported_as_ever(package):
    done = run_job(package, site="import absent_module", job="print('ran')")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "Error in sitecustomize" in done.stderr
    assert "absent_module" in done.stderr
