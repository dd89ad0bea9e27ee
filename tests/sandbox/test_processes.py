"""Nothing that a sandboxed command started outlives the block, or unstall."""

import os
import subprocess
import sys
import time

import psutil

from unstall.sandbox import launch

# One child leaves the session and loses its parent; another drops our variables.
JOB = """
import os, subprocess, time
daemon = subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True, start_new_session=True, text=True)
bare = subprocess.Popen(["env", "-i", "sleep", "60"], start_new_session=True)
open("litter", "w")
print(os.getpid(), int(daemon), bare.pid, flush=True)
time.sleep(60)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_leaving_the_block_ends_every_process(tmp_path):
    with launch.start([sys.executable, "-c", JOB], cwd=tmp_path, stdout=subprocess.PIPE) as child, child.stdout:
        pids = [*map(int, child.stdout.readline().split())]
        assert pids[0] == child.pid and all(map(is_running, pids))
    assert not any(map(is_running, pids))


def test_killing_unstall_ends_every_process_and_leaves_no_file(tmp_path):
    code = f"""
import sys, tempfile
from unstall.sandbox import launch
with launch.start([sys.executable, "-c", {JOB!r}], temporary=[tempfile.mkdtemp()]) as child:
    child.wait()
"""
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=env, stdout=subprocess.PIPE) as unstall:
        pids = [*map(int, unstall.stdout.readline().split())]
        unstall.kill()
    deadline = time.monotonic() + 20
    while os.listdir(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 3 and not any(map(is_running, pids))
    assert os.listdir(tmp_path) == []


def test_a_command_that_cannot_start_is_named():
    with launch.start(["no-such-program"], stderr=subprocess.PIPE) as child:
        assert b"no-such-program could not be started" in child.communicate()[1]
    assert child.returncode == 127


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    with launch.start([sys.executable, "-c", ""], env, stdout=subprocess.PIPE) as child:
        assert child.communicate()[0] == b"mine\n"
