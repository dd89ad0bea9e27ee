import json
import subprocess
import sys

import psutil
from support.cli import assert_one_sentence, in_process, unstall, write_script

from unstall.experiments.trials import runs
from unstall.experiments.trials.change import Change

SCRIPT = """
    import os, sys, time, torch
    from torch.utils.data import DataLoader

    class Remote:
        epoch = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            time.sleep(0.15 if "RANK" in os.environ else 0.01)
            return torch.full((1,), index + self.epoch / 10)

        def set_epoch(self, epoch):
            self.epoch = epoch

    if "--too-large" in sys.argv:
        raise MemoryError("no room")
    model, data = torch.nn.Linear(1, 1), Remote()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    loader = DataLoader(data)
    for epoch in range(2):
        data.set_epoch(epoch)
        for batch in loader:
            model(batch).sum().backward()
            time.sleep(1000 * ("--hang" in sys.argv and epoch))
        torch.save(model, "checkpoint")
"""


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_change_is_measured_checked_and_written_as_a_patch(tmp_path):
    write_script(tmp_path, SCRIPT)
    (tmp_path / "checkpoint").write_text("a week of training")
    before = files_in(tmp_path)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "train.py"]
    flags = ["--set", "num_workers=4", "--patch", "fix.patch", "--budget", "1s", "--json"]  # one run on each side
    done = unstall("try", *flags, "--", *launch, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    (trial,) = found["trials"]
    assert (found["kept"], trial["data"], trial["losses_match"]) == (["num_workers=4"], "same", True)
    assert 1 < found["low"] < found["speedup"] == trial["speedup"] < found["high"]
    assert "s left)" in done.stderr
    assert files_in(tmp_path) == {**before, "fix.patch": (tmp_path / "fix.patch").read_bytes()}
    subprocess.run(["git", "apply", "fix.patch"], cwd=tmp_path, check=True)
    assert "DataLoader(data, num_workers=4)" in (tmp_path / "train.py").read_text()


def test_what_changes_the_data_is_never_kept(tmp_path):
    flags = ["--force", "--set", "num_workers=4", "--set", "persistent_workers=True", "--budget", "1s"]
    found = json.loads(unstall("try", *flags, "--json", write_script(tmp_path, SCRIPT), cwd=tmp_path).stdout)
    assert (found["kept"], found["speedup"], found["trials"][0]["data"]) == ([], 1, "different")


def test_a_crash_and_a_hang_are_results_and_leave_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs.Runner, "_timeout_s", lambda _, change, *__: 5 if "--hang" in change.arguments else 200)
    runner = runs.Runner([sys.executable, str(write_script(tmp_path, SCRIPT))], None, False, print)
    crashed, hung = (runner.run(Change(arguments=(each,)), "") for each in ("--too-large", "--hang"))
    assert "MemoryError: no room" in crashed.problem
    assert "had not finished" in hung.problem
    assert not [each for each in psutil.process_iter(["cmdline"]) if runner.command[1] in (each.info["cmdline"] or ())]


def test_bad_requests_are_refused_before_anything_runs(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    assert_one_sentence(in_process("try", "--patch", script, script, cwd=tmp_path), "would replace")
    assert_one_sentence(in_process("try", "--from", ".", "--env", "A=1", script, cwd=tmp_path), "keep one way")
    assert_one_sentence(in_process("try", "--set", "thread=1", script, cwd=tmp_path), "did you mean threads")
