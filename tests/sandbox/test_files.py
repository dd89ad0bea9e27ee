"""A script sees in the sandbox what it would see outside, and the files are afterwards as they were."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from unstall.sandbox import launch

PROTECTIONS = {
    "mounts": {},
    "landlock": {"use_mounts": False},
    "python": {"use_mounts": False, "use_landlock": False},
}
FILE_WORK = Path(__file__).with_name("file_work.py")


def fill(folder):
    for name in [*"abcdefghijk", "log", "mapped", "raw", "best", "kept/one", "kept/two", "old/x/y", "tree/one"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")
    (folder / "tree/deep").mkdir()
    (folder / "tree/deep/two").write_text("old")
    (folder / "twin").write_text("old")
    (folder / "latest").symlink_to("best")
    (folder / "shortcut").symlink_to("old/x")
    with contextlib.closing(sqlite3.connect(folder / "runs.db")) as database:
        database.executescript("create table runs (number); insert into runs values (1)")
    return folder


def snapshot(folder):
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_nlink, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
        for status in [path.lstat()]
    }


def run(command, folder, **options):
    with launch.start(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as child:
        out, errors = child.communicate(timeout=120)
    assert child.returncode == 0, errors.decode()
    return out.decode()


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """Checks that no scratch folder is left."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)
        assert os.listdir(folder) == []


@pytest.fixture
def project(tmp_path):
    folder = fill(tmp_path / "project")
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


@pytest.fixture(scope="module")
def seen_outside(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("bare"))
    return subprocess.check_output([sys.executable, FILE_WORK], cwd=folder, text=True).splitlines()


def skip_without(protection, folder):
    code = "import ctypes, os; print(os.environ['UNSTALL_SANDBOX'], ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))"
    said = run(python(code), folder, **PROTECTIONS[protection]) if sys.platform == "linux" else ""
    if not ('"overlaid": ["' in said if protection == "mounts" else said.endswith("1\n")):
        pytest.skip(f"this system does not allow {protection}")


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_python_sees_what_it_would_see_outside(project, seen_outside, protection):
    assert run([sys.executable, FILE_WORK], project, **PROTECTIONS[protection]).splitlines() == seen_outside


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="others are ordinary users already")
def test_and_so_it_does_in_a_user_namespace_among_files_of_another_group(tmp_path, seen_outside):
    folder = fill(tmp_path / "project")
    for name in ("a", "log", "tree/deep", "kept/two", "old"):
        try:
            os.chown(folder / name, 0, 4321)
        except OSError:
            pytest.skip("this root has no other group")
    skip_without("mounts", folder)
    before = snapshot(folder)
    code = f"from unstall.sandbox import launch\nwith launch.start({[sys.executable, str(FILE_WORK)]}) as c: c.wait()"
    command = ["setpriv", "--bounding-set=-sys_admin", *python(code)]
    assert subprocess.check_output(command, cwd=folder, text=True).splitlines() == seen_outside
    assert snapshot(folder) == before


@pytest.mark.parametrize("protection", ["mounts", "landlock"])
def test_torch_numpy_and_workers_go_on(project, protection):
    code = """
import numpy as np, torch
from torch.utils.data import DataLoader
torch.save(torch.ones(3), "a")
assert torch.load("a").sum() == torch.load("a", mmap=True).sum() == 3
torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "b")
assert torch.jit.load("b")(torch.tensor(-1.0)) == 0
torch.from_file("c", shared=True, size=4, dtype=torch.uint8).fill_(65)
np.arange(2, dtype="u1").tofile("d")
np.memmap("mapped")[:2] = 66
np.savez("new", x=[1])
print(open("c").read(), np.fromfile("d", "u1"), open("mapped").read(), np.load("new.npz")["x"])
print(sum(DataLoader(range(5), num_workers=2)).item())
"""
    assert run(python(code), project, **PROTECTIONS[protection]) == "AAAAc [0 1] BBd mapped [1]\n10\n"


def test_pyarrow_needs_no_help_from_the_kernel(project):
    pytest.importorskip("pyarrow")
    code = """
from pyarrow import csv, feather, table
rows = table({"x": [1]})
csv.write_csv(rows, "a")
feather.write_feather(rows, "b")
print(csv.read_csv("a") == feather.read_table("b") == rows)
"""
    assert run(python(code), project, **PROTECTIONS["python"]) == "True\n"


def test_other_programs_write_in_the_overlay(project):
    skip_without("mounts", project)
    assert run(["sh", "-c", "echo new > a; rm -r tree; mv a tree; cat tree"], project) == "new\n"


def test_other_programs_are_refused_by_landlock(project):
    skip_without("landlock", project)
    assert run(["sh", "-c", "echo new > a; rm -r tree; mv b c; cat a c"], project, use_mounts=False) == "old aold c"


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_writable_folder_is_really_written_but_not_through_its_links(project, tmp_path, protection):
    out = tmp_path / "out"
    out.mkdir()
    (out / "link").symlink_to(project / "a")
    code = "import os; open('../out/link', 'w'); os.rename('b', '../out/b'); open('../out/b', 'a').write('!')"
    run(python(code), project, writable=[out], **PROTECTIONS[protection])
    assert (out / "b").read_text() == "old b!"


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_large_dataset_that_is_opened_for_writing_by_default_is_not_copied(tmp_path, protection):
    with open(tmp_path / "tokens", "wb") as file:
        file.truncate(2**30 + 1)
    code = "import numpy; tokens = numpy.memmap('tokens'); tokens[0] = 1; print(tokens.mode, tokens[0])"
    assert run(python(code), tmp_path, **PROTECTIONS[protection]) == "c 1\n"
    assert np.memmap(tmp_path / "tokens", mode="r")[0] == 0


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_server_that_was_there_before_can_be_reached(temp, project, protection):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(temp / "socket"))
        server.listen()
        code = f"import socket; socket.socket(socket.AF_UNIX).connect({path!r}); print('connected')"
        assert run(python(code), project, **PROTECTIONS[protection]) == "connected\n"
    os.remove(path)


def test_old_temporary_files_are_found_and_kept(temp, project):
    (temp / "cache").write_text("old")
    code = "import os, tempfile; os.chdir(tempfile.gettempdir()); print(open('cache').read()); os.remove('cache')"
    for options in PROTECTIONS.values():
        assert run(python(code), project, **options) == "old\n"
    (temp / "cache").unlink()
