"""How long a stopped job's threads and processes are waited for."""

import io
import os
import queue
import subprocess
import sys
import threading

import pytest
import torch
from support.cli import wait_until, write_script

from unstall.capture.options import Options
from unstall.capture.stopping import work
from unstall.capture.stopping.work import Patience, Pending, Work
from unstall.store import stops


def waited_s(pending_at):
    now = 0
    patience = Patience(lambda: now)
    while now < 1000 and patience.lasts(pending_at(now)):
        now += 1
    return now


@pytest.mark.parametrize(
    ("is_task", "bytes_per_s", "is_saving", "expected"),
    [
        (False, 100, False, work.SERVICE_QUIET_S),
        (False, 10**7, False, work.SERVICE_LONGEST_S),
        (True, 0, False, work.TASK_QUIET_S),
        (True, 10**5, False, 1000),
        (False, 0, True, 1000),
    ],
)
def test_patience(is_task, bytes_per_s, is_saving, expected):
    assert waited_s(lambda now: [Pending("x", is_task, now * bytes_per_s, is_saving)]) == expected


def test_nothing_pending_is_not_waited_for():
    assert waited_s(lambda _: []) == 0


def test_a_saver_thread_is_pending_only_while_it_saves():
    requests, may_write, found = queue.Queue(), threading.Event(), Work()

    class Stuck(io.BytesIO):
        def write(self, data):
            may_write.wait()
            return super().write(data)

    def serve():
        while requests.get():
            torch.save({}, Stuck())

    def saving():
        return [each.is_saving for each in found.threads() if each.name == "thread saver"]

    saver = threading.Thread(target=serve, name="saver", daemon=True)
    saver.start()
    found.loop_begins()
    wait_until(lambda: saving() == [])
    requests.put(True)
    wait_until(lambda: saving() == [True])
    may_write.set()
    wait_until(lambda: saving() == [])
    requests.put(False)
    saver.join()


def test_a_trainer_is_awaited_only_while_it_makes_progress():
    rank = stops.Rank("elsewhere", 1, None, has_other_ranks=True)
    assert stops.Stragglers(patience_s=99).are_awaited([rank])
    assert not stops.Stragglers(patience_s=0).are_awaited([rank])
    for rank.state in (stops.STOPPED, stops.LEFT):
        assert not stops.Stragglers(patience_s=99).are_awaited([rank])


def test_a_driver_that_is_told_to_halt_in_a_save_finishes_the_save_and_no_more(tmp_path):
    source = """
        import json, os, signal
        def tell(value):
            signal.raise_signal(int(os.environ["UNSTALL_STOP_SIGNAL"]))
            return "whole"
        json.dump([object(), 1], file := open("saved", "w"), default=tell)
        print("went on")
    """
    variables = Options(str(tmp_path), steps=1).variables(os.environ)
    command = [sys.executable, write_script(tmp_path, source)]
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables) == b""
    assert (tmp_path / "saved").read_text() == '["whole", 1]'
