"""A job that `--steps` or `--for` cuts short does what it would have done up to that step, and nothing after."""

import gzip
import os
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest
from support.cli import TIMEOUT_S, UNSTALL, as_json, unstall, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

HEAD = """
import atexit, gzip, os, signal, subprocess, sys, threading, time, torch
model = torch.nn.Linear(2, 2)
def step(): model(torch.ones(2)).sum().backward()
def too_late(*_): open("too-late", "w").close()
"""
RANKS = """
torch.distributed.init_process_group("gloo")
model, rank = torch.nn.parallel.DistributedDataParallel(model), torch.distributed.get_rank()
signal.signal(signal.SIGTERM, too_late)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def script(folder, source, head=HEAD):
    return write_script(folder, head + textwrap.dedent(source))


def test_what_is_under_way_finishes_and_nothing_else_runs(tmp_path):
    script(
        tmp_path,
        """
        def slow_save():
            with open("slow", "w") as file:
                time.sleep(1)
                file.write("whole")

        def autosave():
            while True:
                time.sleep(30)
                too_late()

        atexit.register(too_late)
        signal.signal(signal.SIGTERM, too_late)
        threading.Thread(target=autosave).start()
        log, packed = open("log", "w"), gzip.open("log.gz", "wt")
        pool = torch.multiprocessing.Pool(1)
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        print(os.getpid(), *(child.pid for child in torch.multiprocessing.active_children()), file=open("pids", "w"))
        try:
            for number, _ in enumerate(batches, 1):
                try:
                    step()
                except BaseException:
                    too_late()
                for file in (sys.stdout, log, packed):
                    print(number, file=file)
                if number == 3:
                    threading.Thread(target=slow_save, daemon=True).start()
                    subprocess.Popen("touch new && sleep 1.5 && mv new moved", shell=True)
        finally:
            too_late()
        """,
    )
    driver = f"import os; print('driver'); os.system('{sys.executable} train.py'); open('too-late', 'w')"
    write_script(tmp_path, driver, "driver.py")
    write_script(tmp_path, f"trap 'touch too-late' EXIT\n{sys.executable} driver.py | cat\ntouch too-late", "job.sh")
    env = {"PYTHONUNBUFFERED": ""}
    done = unstall("run", "--no-html", "--steps", 3, "--out", "run", "--", "bash", "job.sh", cwd=tmp_path, env=env)
    assert (done.returncode, sorted(done.stdout.split())) == (0, ["1", "2", "3", "driver"]), done.stderr
    assert (tmp_path / "log").read_bytes() == gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"1\n2\n3\n"
    assert (tmp_path / "slow").read_text() == "whole"
    assert (tmp_path / "moved").exists()
    assert not (tmp_path / "too-late").exists()
    pids = [*map(int, (tmp_path / "pids").read_text().split())]
    assert len(pids) == 3
    assert all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in pids)
    assert all(name in done.stderr for name in ("ForkPoolWorker-1", "(autosave)"))
    report = as_json("report", "run", cwd=tmp_path)
    assert (report["steps"], report["complete"], report["ended_programs"][0]) == (3, True, "bash job.sh")


def test_ranks_stop_at_one_training_step_and_wait_for_each_others_saves(tmp_path):
    source = """
        if rank == 0:
            with torch.no_grad():
                for _ in range(9):
                    model.module(torch.ones(2))
        for number in range(1, 99):
            step()
            if (rank, number) == (1, 5):
                time.sleep(1)
            open(f"rank-{rank}", "w").write(str(number))
    """
    source = "torch.optim.SGD(model.parameters())\n" + textwrap.dedent(source)
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=2", script(tmp_path, source, HEAD + RANKS)]
    done = unstall("run", "--no-html", "--steps", 5, "--", *command, cwd=tmp_path)
    assert done.returncode == 0
    assert not any(word in done.stderr for word in ("Connection", "Traceback", "Error")), done.stderr
    assert [path.read_text() for path in tmp_path.glob("rank-*")] == ["5", "5"]
    assert not (tmp_path / "too-late").exists()


def test_a_rank_that_fails_in_the_last_step_fails_the_job(tmp_path):
    source = """
        for number in range(1, 99):
            step()
            if (rank, number) == (1, 5):
                time.sleep(1)
                os._exit(3)
    """
    command = [*TORCHRUN, "--nproc-per-node=2", script(tmp_path, source, HEAD + RANKS)]
    done = unstall("run", "--no-html", "--steps", 5, "--", *command, cwd=tmp_path)
    assert done.returncode == 1
    assert not (tmp_path / "too-late").exists()


def test_for_stops_hosts_with_folders_of_their_own_at_one_step(tmp_path):
    source = """
        try:
            for number in range(10**9):
                step()
                time.sleep(0.01)
                open(f"rank-{rank}", "w").write(str(number))
        finally:
            too_late()
    """
    path = script(tmp_path, source, HEAD + RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    launchers = [
        subprocess.Popen(
            [*UNSTALL, "run", "--no-html", "--out", f"host-{rank}", "--for", seconds, path],
            cwd=tmp_path,
            env={**os.environ, **group, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, seconds in enumerate(("0.5s", "1h"))
    ]
    said = "".join(launcher.communicate(timeout=TIMEOUT_S)[1] for launcher in launchers)
    assert [launcher.returncode for launcher in launchers] == [0, 0], said
    assert "Connection" not in said
    assert (tmp_path / "rank-0").read_text() == (tmp_path / "rank-1").read_text()
    assert not (tmp_path / "too-late").exists()
