"""Scripts that use what a profiler might get in the way of."""

import asyncio
import concurrent.futures
import cProfile
import io
import os
import pdb
import pstats
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support.cli import TIMEOUT_S, UNSTALL, wait_until, write_script
from support.forked import STEPS, Forked, train

from unstall import load
from unstall.store import tables
from unstall.store.reader import read_run


def compute(seconds):
    """For long enough that the CPU timer fires."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def forks():
    def fork(step):
        if (child := os.fork()) == 0:
            compute(0.01)
            os._exit(step)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == step

    return train(fork, workers=0)


def handles_signals():
    seen = []

    def send(step):
        if step == 2:
            for number in (signal.SIGURG, signal.SIGUSR1, signal.SIGPROF):
                signal.signal(number, lambda number, _: seen.append(number))
        compute(0.01)
        if step == 10:
            signal.raise_signal(signal.SIGUSR1)

    weights = train(send)
    assert seen.count(signal.SIGUSR1) == 1
    assert signal.SIGPROF not in seen
    return weights


def sets_alarms():
    def ring(*_):
        raise TimeoutError

    def wait_for_it(_step):
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            compute(TIMEOUT_S)

    signal.signal(signal.SIGALRM, ring)
    return train(wait_for_it)


def uses_asyncio():
    async def main():
        signalled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
        weights = train(lambda _: compute(0.005))
        signal.raise_signal(signal.SIGUSR1)
        await signalled.wait()
        return weights

    return asyncio.run(main())


def trains_on_a_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(train).result()


def stops_in_pdb():
    shown = io.StringIO()

    def stop(step):
        if step == 3:
            pdb.Pdb(stdin=io.StringIO("next\np step * 111\ncontinue\n"), stdout=shown, readrc=False).set_trace()
            compute(0.03)
            compute(0.01)

    weights = train(stop)
    assert "333" in shown.getvalue()
    return weights


def uses_cprofile():
    profile = cProfile.Profile()
    weights = profile.runcall(train)
    assert any(function == "backward" for _, _, function in pstats.Stats(profile).stats)
    return weights


def uses_torch_profiler():
    with torch.profiler.profile() as profile:
        weights = train(workers=0)
    assert sum(event.name == "aten::linear" for event in profile.events()) == 2 * STEPS
    return weights


WITH_A_WORKER = [handles_signals, sets_alarms, uses_asyncio, trains_on_a_thread, stops_in_pdb, uses_cprofile]


@pytest.mark.parametrize("script", [forks, uses_torch_profiler, *WITH_A_WORKER])
def test_the_script_works_as_it_would_and_is_recorded(tmp_path, script):
    assert Forked(tmp_path, lambda _: script()).finish() == (0, train(workers=int(script in WITH_A_WORKER)))
    report = load(tmp_path).report()
    assert (report.steps, report.complete) == (STEPS, True)
    assert "hook failed" not in str(report.notes)


def test_a_script_that_execs(tmp_path):
    busy = "import sys, time\nwhile time.process_time() < 0.3: pass\nsys.exit(9)"
    job = Forked(tmp_path, lambda _: train() and os.execv(sys.executable, [sys.executable, "-c", busy]))
    assert job.finish() == (9, None)
    assert load(tmp_path).report().steps == STEPS


def test_short_lived_workers_leave_nothing_behind(tmp_path):
    """benchmarks/overhead.py does it with 10,000."""

    def job(_):
        loader, held = torch.utils.data.DataLoader(range(2), num_workers=2), []
        for _ in range(10):
            assert len(list(loader)) == 2
            held.append(psutil.Process().num_fds())
        return min(held[-5:]) <= max(held[:5]), psutil.Process().children()

    assert Forked(tmp_path, job).finish() == (0, (True, []))
    assert load(tmp_path).report().loaders[0].epoch_count == 10


def test_two_recordings_at_once(tmp_path):
    jobs = [Forked(tmp_path / name, lambda _: train(lambda _: time.sleep(0.02))) for name in "ab"]
    assert [job.finish() for job in jobs] == [(0, train())] * 2
    assert [load(job.folder).report().steps for job in jobs] == [STEPS] * 2


def test_one_run_inside_another_and_a_killed_launcher(tmp_path):
    source = """
        import pathlib, time, torch
        model = torch.nn.Linear(2, 2)
        for step in range(6):
            model(torch.ones(2)).sum().backward()
        pathlib.Path("training").touch()
        time.sleep(60)
        print("went on")
    """
    inner = [*UNSTALL, "run", "--out", "inner", write_script(tmp_path, source)]
    outer = subprocess.Popen(
        [*UNSTALL, "run", "--out", "outer", "--", *inner], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    wait_until((tmp_path / "training").exists)
    wait_until(lambda: any(len(log.rows(tables.STEPS)) == 6 for log in read_run(tmp_path / "inner").logs))
    (launcher,) = (child for child in psutil.Process(outer.pid).children() if "inner" in child.cmdline())
    launcher.kill()
    out, err = outer.communicate(timeout=TIMEOUT_S)
    assert (outer.returncode, out, b"hook failed" in err) == (-signal.SIGKILL, b"", False)
    report = load(tmp_path / "inner").report()
    assert (report.steps, report.complete) == (6, False)
    assert len(list((tmp_path / "outer").glob("*.rec"))) == 1  # its launcher's
