"""Whatever fails around or inside unstall, training gives the weights and the exit code that it would have."""

import errno
import functools
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.cli import wait_until
from support.forked import STEPS, Forked, train

import unstall
from unstall.capture import flush_loop
from unstall.capture.hooking import guard
from unstall.store import tables
from unstall.store.reader import read_run

expected = functools.cache(train)
NOBODY = 65534


def steps_on_disk(folder):
    return sum(len(log.rows(tables.STEPS)) for log in read_run(folder).logs)


def with_disk_fault(folder, cause, mend=None):
    """The fault comes once five steps are on disk, and training goes on when the writer has met it."""

    def job(recorder):
        def each_step(step):
            if step == 4:
                wait_until(lambda: steps_on_disk(folder) == 5)
                cause(Path(recorder.session.writer.path))
                wait_until(lambda: recorder.session.writer._unwritten)
                time.sleep(flush_loop.FLUSH_INTERVAL_S)
            if step == 8 and mend:
                mend()

        return train(each_step, workers=0)

    return Forked(folder, job).finish()


def fill(path):
    size = path.stat().st_size + 20  # in the middle of a block
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk(tmp_path):
    assert with_disk_fault(tmp_path, fill) == (0, expected(workers=0))
    report = unstall.load(tmp_path).report()
    assert (report.steps, report.complete) == (5, False)


def test_a_disk_that_has_room_again_gets_every_step(tmp_path):
    def free():
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    assert with_disk_fault(tmp_path, fill, free) == (0, expected(workers=0))
    report = unstall.load(tmp_path).report()
    assert (report.steps, report.complete, read_run(tmp_path).damage) == (STEPS, True, [])


def test_a_deleted_folder(tmp_path, capfd):
    assert with_disk_fault(tmp_path / "run", lambda path: shutil.rmtree(path.parent)) == (0, expected(workers=0))
    assert capfd.readouterr().err.count("will be tried again") == 1


def test_a_read_only_folder(tmp_path, capfd):
    def forbid(path):
        path.chmod(0o444)
        path.parent.chmod(0o555)
        if os.geteuid() == 0:  # who may write anywhere
            os.seteuid(NOBODY)

    assert with_disk_fault(tmp_path, forbid) == (0, expected(workers=0))
    assert os.strerror(errno.EACCES) in capfd.readouterr().err
    assert unstall.load(tmp_path).report().steps == 5


def test_a_folder_that_cannot_be_made_leaves_the_block_unrecorded(tmp_path, capfd):
    (tmp_path / "file").touch()
    with unstall.record(tmp_path / "file" / "run") as run:
        assert train(workers=0) == expected(workers=0)
    assert "nothing is recorded" in capfd.readouterr().err
    with pytest.raises(unstall.UnstallError, match="does not exist"):
        run.report()


def test_writing_goes_on_after_a_fork_with_no_further_step(tmp_path):
    def job(_):
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        wait_until(lambda: steps_on_disk(tmp_path) == 1)

    assert Forked(tmp_path, job).finish() == (0, None)


def test_writes_that_hang(tmp_path, monkeypatch):
    def hang(path):
        os.mkfifo(tmp_path / "pipe")  # opening it blocks in the kernel, as on a stuck mount
        os.link(path, tmp_path / "kept")
        os.replace(tmp_path / "pipe", path)

    monkeypatch.setattr(flush_loop, "RANK_CLOSE_S", 0.2)
    assert with_disk_fault(tmp_path, hang) == (0, expected(workers=0))
    os.replace(tmp_path / "kept", next(tmp_path.glob("*.rec")))
    assert unstall.load(tmp_path).report().steps == 5


def test_a_kill_of_the_whole_job_loses_at_most_its_last_second(tmp_path):
    a_second, done = 100, 245  # steps, which a busy machine only makes longer

    def job(_):
        model = torch.nn.Linear(1, 1)
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(999, 1), num_workers=1), 1):
            model(batch).sum().backward()
            time.sleep(1 / a_second)
            if step == done:
                os.killpg(os.getpid(), signal.SIGKILL)

    assert Forked(tmp_path, job).finish() == (-signal.SIGKILL, None)
    report = unstall.load(tmp_path).report()
    assert done - a_second <= report.steps <= done
    assert sum(len(log.rows(tables.BATCHES)) for log in read_run(tmp_path).logs) >= done - a_second
    assert not report.complete


def test_a_killed_rank_has_written_without_being_asked(tmp_path):
    job = Forked(tmp_path, lambda _: train(lambda step: step == 4 and threading.Event().wait(), workers=0))
    wait_until(lambda: steps_on_disk(tmp_path) == 5)
    job.process.kill()
    assert job.finish() == (-signal.SIGKILL, None)
    assert unstall.load(tmp_path).report().steps == 5


def test_a_killed_worker_is_torchs_error_as_ever(tmp_path):
    def kill_the_worker(step):
        if step == 1:
            wait_until(lambda: steps_on_disk(tmp_path) == 2)
            psutil.Process().children()[0].kill()
            wait_until(bool)  # for torch's signal handler; a next() could fail too, and two errors would race

    def job(_):
        with pytest.raises(RuntimeError, match="killed by signal"):
            train(kill_the_worker)
        return "raised"

    assert Forked(tmp_path, job).finish() == (0, "raised")
    assert unstall.load(tmp_path).report().steps >= 2


def test_an_exception_in_any_one_hook(tmp_path):
    def breaking(name, place):
        """From the hook's nth call on: when it is installed, before its first hook, after it, and so on."""
        calls = iter(range(place))

        def broken(hook, function):
            def call(*args, **kwargs):
                if hook.name == name and next(calls, None) is None:
                    raise ZeroDivisionError("planted")
                return function(*args, **kwargs)

            return call if hook.name == name else function

        around, guarded, marking = guard.Guard.around, guard.Guard.guarded, guard.Guard.marking
        guard.Guard.guarded = lambda hook, function: guarded(hook, broken(hook, function))
        guard.Guard.around = lambda hook, original, before, after, *more: around(
            hook, original, broken(hook, before), broken(hook, after), *more
        )
        guard.Guard.marking = lambda hook, original, begin, end=None, *more: marking(
            hook, original, broken(hook, begin), end and broken(hook, end), *more
        )

    _, names = Forked(tmp_path / "names", lambda recorder: train() and list(recorder.guards)).finish()
    hooking = ("loader", "fetch", "handoff", "backward", "optimizer")
    assert {*hooking, "stacks", "disk"} <= set(names)
    for name, place in [*((name, 0) for name in names), *((name, place) for name in hooking for place in (9, 10))]:
        workers = int(name in ("children", "loader", "fetch", "handoff", "stacks"))
        job = Forked(
            tmp_path / f"{name}{place}", lambda _, n=workers: train(workers=n), functools.partial(breaking, name, place)
        )
        assert job.finish() == (0, expected(workers=workers)), name
        assert not read_run(job.folder).damage
    assert "The backward hook failed" in str(unstall.load(tmp_path / "backward9").report().notes)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index"),
        (torch.utils.data._utils.fetch, "_MapDatasetFetcher"),
        (torch.autograd, "_engine_run_backward"),
        (torch.optim.Optimizer, "_patch_step_function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_private_name_that_has_moved(tmp_path, owner, name):
    original = getattr(owner, name)

    def job(_):
        setattr(owner, name, original)  # torch's own code knows where it is
        return train(workers=0)

    assert Forked(tmp_path, job, lambda: delattr(owner, name)).finish() == (0, expected(workers=0))
    report = unstall.load(tmp_path).report()
    assert report.steps == STEPS
    assert any("hook failed" in note and name in note for note in report.notes)
