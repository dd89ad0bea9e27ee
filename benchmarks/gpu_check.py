"""Checks unstall on this machine's GPU in under nine minutes, and writes one archive of all that it found.

python benchmarks/gpu_check.py [--device cuda|lag] [--out FOLDER]
python benchmarks/gpu_check.py --download [PYTHON_VERSION]

It needs only torch. Whatever else is missing goes into build/gpu-site, from build/wheels if `--download` has filled
that on another machine. `--device lag` rehearses it on the test accelerator.
"""

import argparse
import contextlib
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, SITE = ROOT / "build" / "wheels", ROOT / "build" / "gpu-site"
DESCRIBE = """import sys, torch
print("Python", sys.version, "\\ntorch", torch.__version__, "for CUDA", torch.version.cuda)
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_name(index))
sys.exit(sys.argv[1] == "cuda" and not torch.cuda.is_available() and "This torch sees no GPU.")"""


def requirements():
    """Python 3.10 has no parser for TOML."""
    listed = re.search(r"(?ms)^dependencies = \[(.*?)\]$", (ROOT / "pyproject.toml").read_text())[1]
    return [*re.findall(r'"([^"]+)"', listed), "pytest"]


def download(version):
    other = ["--python-version", version] if version else []
    words = ["download", "--quiet", "--only-binary=:all:", "--dest", WHEELS, *other, *requirements()]
    return subprocess.run([sys.executable, "-m", "pip", *words]).returncode


def install_what_is_missing():
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    present = {normal(each.name) for each in importlib.metadata.distributions(path=[*sys.path, str(SITE)])}
    if missing := [each for each in requirements() if normal(each) not in present]:
        source = ["--no-index", "--find-links", WHEELS] if WHEELS.is_dir() else []
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", SITE, *source, *missing], check=True)


def parts(device, folder):
    """For each, its arguments to Python and its limit in seconds. Together they stay under nine minutes."""
    overhead = ["gpu_busy", "gpu_syncing", "gpu_launching"]
    return {
        "machine": (["-c", DESCRIBE, device], 30),
        "jobs": ([ROOT / "benchmarks" / "device_accuracy.py", "--keep", folder / "jobs"], 130),
        "tests": (["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerator"], 190),
        "overhead": ([ROOT / "benchmarks" / "overhead.py", *overhead], 180),
    }


def run(arguments, limit_s, log, environment):
    with log.open("w") as file:
        options = {"cwd": ROOT, "env": environment, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-u", *arguments], **options)
    try:
        return "passed" if process.wait(limit_s) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def check(device, out):
    install_what_is_missing()
    path = [ROOT / "src", ROOT / "tests", SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "TEST_DEVICE": device, "PYTHONPATH": os.pathsep.join(map(str, path))}
    outcomes = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part, (arguments, limit_s) in parts(device, folder).items():
            began, log = time.monotonic(), folder / f"{part}.txt"
            outcomes[part] = run(arguments, limit_s, log, environment)
            print(
                f"{log.read_text()[-3000:]}\n{part}: {outcomes[part]} in {time.monotonic() - began:.0f} s\n", flush=True
            )
            if outcomes["machine"] != "passed":
                return 2
        (folder / "summary.txt").write_text("".join(f"{part}: {outcome}\n" for part, outcome in outcomes.items()))
        print("Results, recordings and traces:", shutil.make_archive(str(out / "gpu-check"), "gztar", folder))
    return int(set(outcomes.values()) != {"passed"})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "lag"], default="cuda")
    parser.add_argument("--out", type=Path, default=ROOT / "build", metavar="FOLDER")
    parser.add_argument("--download", nargs="?", const="", metavar="PYTHON_VERSION")
    arguments = parser.parse_args()
    return check(arguments.device, arguments.out) if arguments.download is None else download(arguments.download)


if __name__ == "__main__":
    sys.exit(main())
