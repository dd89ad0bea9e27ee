import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from support.cli import (
    TIMEOUT_S,
    UNSTALL,
    as_json,
    assert_one_sentence,
    in_process,
    line_of,
    unstall,
    wait_until,
    write_script,
)

ENDLESS = """
    import pathlib, time, torch
    model = torch.nn.Linear(2, 2)
    try:
        for step in range(10**9):
            model(torch.ones(2)).sum().backward()
            time.sleep(0.01)
            if step == 5:
                pathlib.Path("training").touch()
    finally:
        print("unwound")
    print("went on")
"""
COUNTS_SIGNALS = """
    import pathlib, signal, sys, time
    seen = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: seen.append(time.monotonic()))
    pathlib.Path("training").touch()
    while not seen or time.monotonic() < seen[0] + 1:
        time.sleep(0.01)
    sys.exit(40 + len(seen))
"""


def started(tmp_path, source):
    command = [*UNSTALL, "run", write_script(tmp_path, source)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell starts a background job, which the tests may be, with Ctrl-C ignored; a handler is not inherited.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=tmp_path, **options)
    signal.signal(signal.SIGINT, handler)
    wait_until((tmp_path / "training").exists)
    return process


def test_every_start_method_is_reached_and_the_line_is_named(tmp_path):
    script = write_script(
        tmp_path,
        """
        import time, torch

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                time.sleep(0.05)  # slow
                return torch.ones(2)

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 2)
            for method in ("fork", "spawn", "forkserver"):
                for batch in torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=method):
                    model(batch).sum().backward()
        """,
    )
    done = unstall("run", script.name, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Waiting" in done.stderr
    assert f"train.py:{line_of(script, '# slow')}" in done.stderr
    report = as_json("report", cwd=tmp_path)
    assert (report["complete"], report["steps"], report["exit_code"], report["notes"]) == (True, 24, 0, [])
    assert report["loaders"][0]["workers"][0]["batches"] == 24
    assert report["lines"]["epoch_boundary"][0]["where"]["source"] == "import time, torch"
    assert report["hosts"][0]["allowed_cores"] == len(os.sched_getaffinity(0))
    assert (tmp_path / ".unstall" / ".gitignore").read_text() == "*\n"
    assert "Hottest lines" in unstall("report", cwd=tmp_path).stdout


def test_arguments_streams_site_hooks_and_exit_code_are_the_scripts(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "import builtins; builtins.customised = True", "sitecustomize.py")
    source = """
        import sys, sitecustomize
        print(sys.argv, input(), customised, sitecustomize.__file__, sys.path, "unstall" in sys.modules)
        sys.exit(7)
    """
    words = [write_script(tmp_path, source), "--out", "--", "--steps", "a b"]
    env = {"PYTHONPATH": str(tmp_path / "site")}
    done = unstall("run", *words, cwd=tmp_path, env=env, input="typed\n")
    bare = subprocess.run(
        [sys.executable, *words], env=os.environ | env, input="typed\n", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (7, bare.stdout)


def test_the_script_keeps_the_terminal(tmp_path):
    script = write_script(tmp_path, "import os, sys; sys.exit(20 + sum(map(os.isatty, range(3))))")
    ours, terminal = pty.openpty()
    with open(ours), open(terminal):
        done = subprocess.run([*UNSTALL, "run", script], cwd=tmp_path, stdin=terminal, stdout=terminal, stderr=terminal)
    assert done.returncode == 23


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.kill, signal.SIGUSR1), (os.killpg, signal.SIGUSR1)]
)
def test_a_signal_reaches_the_script_once(tmp_path, send, number):
    process = started(tmp_path, COUNTS_SIGNALS)
    send(process.pid, number)
    process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 41


def test_ctrl_c_gives_a_report_and_leaves_no_process(tmp_path):
    process = started(tmp_path, ENDLESS)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=TIMEOUT_S)
    assert (process.returncode, out) == (-signal.SIGINT, "unwound\n")
    assert err.index("KeyboardInterrupt") < err.index("Waiting")
    assert not any(member.is_running() for member in family)


def test_a_run_can_be_read_while_it_runs_and_after_a_kill(tmp_path):
    process = started(tmp_path, ENDLESS)
    wait_until(lambda: in_process("report", cwd=tmp_path).returncode == 0)
    running = as_json("report", cwd=tmp_path)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    killed = as_json("report", cwd=tmp_path)
    assert (running["complete"], killed["complete"]) == (False, False)
    assert killed["steps"] >= running["steps"] > 0


def test_a_kill_of_the_launcher_kills_the_job(tmp_path):
    process = started(tmp_path, COUNTS_SIGNALS)
    process.kill()
    assert process.communicate(timeout=TIMEOUT_S)[0] == ""  # the job holds the pipe for as long as it lives


def test_a_job_runs_although_its_folder_cannot_be_written(tmp_path):
    (tmp_path / ".unstall").touch()
    done = unstall("run", "--", "sh", "-c", "echo ran; exit 7", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "ran\n")
    assert "nothing is recorded" in done.stderr


def test_a_crash_gives_a_report_and_its_exit_code(tmp_path):
    source = "import torch\nfor batch in torch.utils.data.DataLoader(range(3)):\n    pass\nraise ValueError('broken')"
    done = unstall("run", "--no-html", write_script(tmp_path, source), cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.index("ValueError: broken") < done.stderr.index("Waiting")


def test_a_command_that_neither_trained_nor_loaded_is_told_so(tmp_path):
    done = unstall("run", "--", "true", cwd=tmp_path)
    assert done.returncode == 0
    assert "Nothing trained" in done.stderr.splitlines()[-1]
    assert_one_sentence(unstall("report", cwd=tmp_path), "Nothing trained")


def test_no_run_is_overwritten(tmp_path):
    unstall("run", "--out", "run", "--", "true", cwd=tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    assert_one_sentence(
        unstall("run", "--out", "run", "--", "touch", "ran", cwd=tmp_path), "another job's run", "--out"
    )
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        (["run", "absent.py"], ["absent.py", "does not exist"]),
        (["run", "--", "absent-program"], ["absent-program", "not found"]),
        (["run", "bash", "job.sh"], ["after `--`"]),
        (["run", "--out", "train.py", "train.py"], ["it is a file"]),
        (["run", "--for", "soon", "train.py"], ["--for", "30s"]),
        (["run", "--max-disk", "1", "train.py"], ["--max-disk", "10 MB"]),
        (["run", "--steps", "0", "train.py"], ["--steps", "above zero"]),
        (["run", "--set", "num_worker=2", "train.py"], ["did you mean num_workers"]),
        (["report", "."], ["not a run"]),
        (["report", "absent"], ["absent", "does not exist"]),
        (["report"], ["no run under", "unstall run"]),
    ],
)
def test_bad_input_gets_one_sentence_and_starts_nothing(tmp_path, words, parts):
    write_script(tmp_path, "open('ran', 'w')")
    assert_one_sentence(unstall(*words, cwd=tmp_path), *parts)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_importing_unstall_loads_neither_torch_nor_numpy():
    source = "import sys, unstall; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[]\n"
