"""unstall as a user gets it: from a wheel or a git URL, in an empty environment outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCH = (ROOT / "constraints.txt").read_text().split()[0]


def call(*command, cwd, path=None):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env["PATH"] = os.pathsep.join(filter(None, [path and str(path), env["PATH"]]))
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def environment(folder, *requirements):
    call(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    call(folder / "bin/pip", "install", "--quiet", *requirements, cwd=folder.parent)
    return folder / "bin"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def wheel(work):
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=work)
    return next(work.glob("*.whl"))


@pytest.fixture(scope="module")
def with_torch(work):
    return environment(work / "training", TORCH)


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = call("git", "ls-files", "unstall", cwd=ROOT / "src").stdout.split()
    assert names == set(tracked)
    assert "unstall/capture/boot/sitecustomize.py" in names
    assert any(name.startswith("unstall/report/renderers/") and not name.endswith(".py") for name in names)


def test_installed_alone_it_records_a_script_of_another_environment(work, wheel, with_torch):
    alone = environment(work / "alone", wheel)
    (work / "train.py").write_text(
        "import torch\nmodel = torch.nn.Linear(1, 1)\n"
        "for x in torch.utils.data.DataLoader(torch.ones(9, 1), num_workers=1):\n    model(x).backward()\n"
    )
    said = call(alone / "unstall", "run", "train.py", cwd=work, path=with_torch).stderr
    assert "hook failed" not in said
    assert f"under {with_torch / 'python'}" in said
    assert "Waiting" in next(work.glob(".unstall/*/report.html")).read_text()
    report = json.loads(call(alone / "unstall", "report", "--json", cwd=work).stdout)
    assert (report["steps"], report["loaders"][0]["workers"][0]["batches"]) == (9, 9)
    assert "torch" not in call(alone / "pip", "list", cwd=work).stdout
    demo = subprocess.run([alone / "unstall", "demo"], cwd=work, capture_output=True, text=True)
    assert (demo.stdout, "`demo` extra" in demo.stderr) == ("", True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(work, wheel, with_torch, source):
    # Older releases of pip refuse a git URL that has no host.
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri().replace('://', '://localhost', 1)}"
    call(with_torch / "pip", "install", "--quiet", TORCH, f"unstall[demo] @ {url}", cwd=work)
    try:
        assert "speed-up" in call(with_torch / "unstall", "demo", cwd=work).stdout
    finally:
        call(with_torch / "pip", "uninstall", "--quiet", "--yes", "unstall", cwd=work)
