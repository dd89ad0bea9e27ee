"""How a job ended: in a crash, in a hang, or well after a long pause."""

import re

import pytest
import torch
from support.cli import as_json, line_of, write_script
from support.cli import unstall as command
from support.jobs import add_monitor
from support.recordings import Rank, at, report_of, save

import unstall
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity

CRASHES = """
    import os, sys, torch

    def train(rank=0):
        model = torch.nn.Linear(1, 1)
        for step in range(9):
            model(torch.ones(1, 1)).backward()
        raise ValueError("no access with token=" + os.environ["SECRET"])  # crash

    sys.excepthook = lambda *_: None
    {}
"""
SECRET = "hf_Zq8xK3vP9mW2nL7tR4yB6cD1sF5gH0jA"


@pytest.mark.parametrize("start", ["train()", "torch.multiprocessing.start_processes(train, start_method='fork')"])
def test_a_crash_comes_first_with_its_exception_and_line(tmp_path, start):
    script = write_script(tmp_path, CRASHES.format(start))
    done = command("run", "--out", "run", script, cwd=tmp_path, env={"SECRET": SECRET})
    line, run = line_of(script, "# crash"), unstall.load(tmp_path / "run")
    page = re.sub(r"(?s)<head>.*?</head>|<[^>]+>", "", (tmp_path / "run/report.html").read_text())
    assert done.returncode == 1
    for text in (done.stderr, run.report().to_markdown(), page):
        assert text.index("crashed with ValueError") < text.index(f"train.py:{line}") < text.index("Waiting ")
    failure = as_json("report", "run", cwd=tmp_path)["failure"]
    assert (failure["error"], failure["where"]["line"], "no access" in failure["message"]) == ("ValueError", line, True)
    assert not [file for file in (tmp_path / "run").iterdir() if SECRET.encode() in file.read_bytes()]


def test_an_exception_that_leaves_a_recorded_block_is_its_crash(tmp_path):
    with pytest.raises(KeyError), unstall.record(tmp_path / "run") as run:
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        raise KeyError("label")
    assert run.report().failure.error == "KeyError"


def trained(index=0, ranks=1, *, code=None, ended=()):
    rank = Rank(100 + index)
    rank.writer.note(facts.Placement(index, ranks, in_group=ranks > 1))
    for _ in range(30):
        rank.step()
    if code is not None:
        add_monitor(rank).writer.note(notes.Exit(code, at(60_000), list(ended)))
    return rank


@pytest.mark.parametrize(("code", "first_line"), [(-9, "ended by SIGKILL"), (3, "status 3"), (0, "Waiting")])
def test_with_no_exception_the_signal_or_status_comes_first(tmp_path, code, first_line):
    report = unstall.load(save(tmp_path / "run", trained(code=code))).report()
    assert first_line in str(report).splitlines()[0]


def test_programs_that_a_limit_ended_are_named():
    report = report_of(trained(code=0, ended=["rsync"]))
    assert (report.ended_programs, any("rsync" in note for note in report.notes)) == (["rsync"], True)


def standing(rank, activity, *, is_stalled=True, closed=False, line=7):
    since, rank.ended = rank.now, closed
    rank.do(activity, 20_000)
    rank.writer.note(notes.Standing(at(since + 16_000), at(since), is_stalled, activity, 0, rank.stack(line), None, []))
    rank.add(tables.USAGE, time=rank.now)
    return rank


@pytest.mark.parametrize(
    ("code", "closed", "crash_line", "is_hung"),
    [
        (None, False, None, True),
        (-9, False, None, True),
        (-2, True, 7, True),
        (1, True, 8, False),
        (0, True, None, False),
        (0, False, None, False),
        (None, True, None, False),
    ],
    ids=["running", "killed", "interrupted", "crashed later", "exit", "os._exit", "no launcher"],
)
def test_a_pause_is_a_hang_only_if_the_job_never_got_past_it(code, closed, crash_line, is_hung):
    rank = standing(trained(code=code), Activity.OTHER, closed=closed)
    if crash_line:
        rank.writer.note(notes.Crash("KeyboardInterrupt", rank.stack(crash_line)))
    assert (report_of(rank).hang is not None) == is_hung


def test_a_running_job_that_has_gone_on_is_not_hung():
    rank = standing(trained(), Activity.NEXT)
    rank.writer.note(notes.Standing(at(rank.now), at(rank.now), False, Activity.OTHER, 0, 0, None, []))
    assert report_of(rank).hang is None


@pytest.mark.parametrize("is_stalled", [False, True])
def test_ranks_that_wait_for_a_save_are_hung_only_once_the_save_is(is_stalled):
    saving = standing(trained(0, 2), Activity.CHECKPOINT, is_stalled=is_stalled)
    assert (report_of(saving, standing(trained(1, 2), Activity.COLLECTIVE)).hang is not None) == is_stalled
